// Reads each file of plans that is named, and looks up and launches all that it has.
// Prints a line for each: how many plans ran, or else the first error.
#include <cstdio>
#include <fstream>
#include <sstream>

#include "bundle.h"
#include "plan.h"

using namespace ort_triton;

size_t launch_all(const Bundle& bundle) {
  size_t count = 0;
  for (const Bundle::Entry& entry : bundle.entries()) {
    for (const auto& [inputs, plans] : entry.plans) {
      const Interface node{std::string(entry.computation), inputs, entry.is_constant,
                           entry.output_elements};
      bundle.check(node);
      try {
        bundle.plan(node, {}, 0, false);
      } catch (const std::runtime_error&) {
        // Its message lists the shapes that the file has.
      }
      for (const bool tf32 : {false, true}) {
        const Plan plan(bundle.plan(node, inputs, 0, tf32), inputs.size());
        const std::vector<void*> sources(inputs.size()), targets(plan.output_shapes().size());
        void* const scratch = nullptr;
        plan.launch({sources.data(), targets.data(), &scratch}, nullptr);
        ++count;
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
