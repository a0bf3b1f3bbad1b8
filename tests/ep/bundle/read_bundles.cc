// Reads each file of plans that is named, and looks up and launches all that it has.
// Prints a line for each: how many plans ran, or else the first error.
#include <cstdio>
#include <fstream>
#include <sstream>

#include "plans/bundle.h"
#include "plans/plan.h"

using namespace ort_triton;

// The node that a run with this signature would have, and where the signature has its sizes.
Interface node_for(const Bundle::Entry& entry, const Signature& signature,
                   std::vector<size_t>& sizes) {
  size_t at = kFirstInputWord;
  for (size_t i = 0; i < entry.is_constant.size() && at + 1 < signature.size(); ++i, ++at) {
    const auto rank = static_cast<size_t>(signature[at + 1]);
    at += 2;
    for (size_t axis = 0; axis < rank && at < signature.size(); ++axis) sizes.push_back(at++);
    if (i + 1 == entry.is_constant.size() &&
        at + 1 + entry.output_elements.size() == signature.size()) {
      return {std::string(entry.computation), TensorTypes(i + 1), entry.is_constant,
              entry.output_elements};
    }
  }
  throw std::runtime_error("no run has such a signature");
}

void launch(const Bundle& bundle, const RangePlan& range, const Signature& signature, size_t inputs) {
  const Plan plan(range.message_for(signature), inputs,
                  [&](std::string_view digest) { return bundle.cubin(digest); });
  const std::vector<void*> sources(inputs), targets(plan.output_shapes().size());
  void* const scratch = nullptr;
  plan.launch({sources.data(), targets.data(), &scratch}, nullptr);
}

size_t launch_all(const Bundle& bundle) {
  size_t count = 0;
  for (const Bundle::Entry& entry : bundle.entries()) {
    for (const auto& plan : entry.plans) {
      std::vector<size_t> sizes;
      const Interface node = node_for(entry, plan->sample(), sizes);
      bundle.check(node);
      bundle.why_none(node, plan->sample());
      launch(bundle, *plan, plan->sample(), node.inputs.size());
      ++count;

      const std::shared_ptr<Book> book = bundle.book_for(node);
      for (const size_t at : sizes) {
        for (const int64_t size : {int64_t{0}, int64_t{77}, int64_t{1} << 62}) {
          Signature other = plan->sample();
          other[at] = size;
          if (const auto chosen = book->choose(other).plan) {
            launch(bundle, *chosen, other, node.inputs.size());
          }
        }
      }
    }
  }
  return count;
}

int main(int argc, char** argv) {
  for (int i = 1; i < argc; ++i) {
    std::ostringstream content;
    content << std::ifstream(argv[i]).rdbuf();
    try {
      std::printf("%zu plans ran\n", launch_all(Bundle("it", content.str())));
    } catch (const std::runtime_error& error) {
      const std::string_view text = error.what();
      std::printf("%.*s\n", static_cast<int>(text.substr(0, text.find('\n')).size()), text.data());
    }
  }
}
