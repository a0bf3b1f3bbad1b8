#include "bundle.h"

#include <dlfcn.h>

#include <algorithm>
#include <cerrno>
#include <cstdio>
#include <cstdlib>
#include <functional>
#include <list>
#include <memory>
#include <mutex>

#include "../wire.h"

namespace ort_triton {
namespace {

constexpr char kFileName[] = "plans.bin";
constexpr std::string_view kMagic = "ort-triton plans";
constexpr int64_t kVersion = 2;
constexpr size_t kHeaderBytes = kMagic.size() + 3 * sizeof(int64_t);

// The CRC-32 of zlib.
uint32_t checksum(std::string_view data) {
  std::array<uint32_t, 256> table;
  for (uint32_t byte = 0; byte < table.size(); ++byte) {
    uint32_t rest = byte;
    for (int bit = 0; bit < 8; ++bit) rest = rest >> 1 ^ (rest & 1 ? 0xEDB88320 : 0);
    table[byte] = rest;
  }
  uint32_t crc = ~0u;
  for (const unsigned char byte : data) crc = crc >> 8 ^ table[(crc ^ byte) & 0xFF];
  return ~crc;
}

std::string read_file(const std::string& path) {
  const std::unique_ptr<FILE, int (*)(FILE*)> file(std::fopen(path.c_str(), "rbe"), std::fclose);
  std::string content;
  if (file) {
    char block[1 << 14];
    while (const size_t size = std::fread(block, 1, sizeof block, file.get())) {
      content.append(block, size);
    }
    if (!std::ferror(file.get())) return content;
  }
  const std::string cause = std::strerror(errno);
  throw std::runtime_error(
      "cannot read " + path + ": " + cause +
      ". Load the library from a folder that `ort-triton compile` wrote or, in Python, pass the "
      "result of ort_triton.get_library_path(), called in this process");
}

bool serves(const Bundle::Entry& entry, const Interface& node) {
  // Kernels may read a constant early. ORT's optimiser can only make more inputs constant.
  return entry.computation == node.computation && entry.output_elements == node.output_elements &&
         std::equal(entry.is_constant.begin(), entry.is_constant.end(), node.is_constant.begin(),
                    node.is_constant.end(), std::less_equal());
}

// Version 1 has two plans for each set of input shapes, without TF32 and with it, as numbered pieces.
RangePlans read_exact_plans(Reader& in, const std::vector<std::string_view>& pieces, size_t outputs) {
  const auto piece = [&] {
    const auto index = static_cast<size_t>(in.word());
    if (index >= pieces.size()) throw std::runtime_error("a piece of a plan is missing");
    return pieces[index];
  };
  static constexpr std::string_view kNothingInPlace("\0\0\0\0\0\0\0\0", sizeof(int64_t));
  RangePlans plans;
  for (int64_t left = in.word(); left > 0; --left) {
    Signature signature(kFirstInputWord);
    for (int64_t inputs = in.word(); inputs > 0; --inputs) {
      signature.push_back(in.word());
      const std::vector<int64_t> sizes = in.list([&] { return in.word(); });
      signature.push_back(static_cast<int64_t>(sizes.size()));
      signature.insert(signature.end(), sizes.begin(), sizes.end());
      signature.push_back(true);
    }
    signature.insert(signature.end(), outputs, true);
    for (const bool tf32 : {false, true}) {
      signature[kTf32Word] = tf32;
      std::vector<std::string_view> message = in.list(piece);
      message.push_back(kNothingInPlace);
      plans.push_back(std::make_shared<const RangePlan>(signature, std::move(message)));
    }
  }
  return plans;
}

std::string describe(const TensorTypes& types) {
  static constexpr std::array kElements{"undefined",  "float32", "uint8",  "int8",   "uint16",
                                        "int16",      "int32",   "int64",  "string", "bool",
                                        "float16",    "float64", "uint32", "uint64", "complex64",
                                        "complex128", "bfloat16"};
  std::string text;
  for (const auto& [element, sizes] : types) {
    text += text.empty() ? "" : ", ";
    const auto index = static_cast<size_t>(element);
    text += index < kElements.size() ? kElements[index] : "type " + std::to_string(element);
    text += "[";
    for (size_t i = 0; i < sizes.size(); ++i) text += (i ? "," : "") + std::to_string(sizes[i]);
    text += "]";
  }
  return "(" + text + ")";
}

std::string describe(const cuda::Gpu& gpu) {
  return gpu.name + " (sm_" + std::to_string(gpu.capability) + ", " +
         std::to_string(gpu.shared_bytes / 1024) + " KiB of shared memory)";
}

}  // namespace

Bundle::Bundle(std::string path, std::string content)
    : path_(std::move(path)), content_(std::move(content)) {
  const std::string_view whole = content_;
  const auto refusal = [&](const std::string& cause) {
    return std::runtime_error(path_ + " " + cause);
  };
  if (whole.substr(0, kMagic.size()) != kMagic.substr(0, whole.size())) {
    throw refusal("is not a file of ort-triton's plans");
  }
  if (whole.size() < kHeaderBytes) throw refusal("is truncated");
  Reader header(whole.substr(kMagic.size()));
  const int64_t version = header.word();
  if (version < 1 || version > kVersion) {
    throw refusal("has format version " + std::to_string(version) + ", and this library reads 1 to " +
                  std::to_string(kVersion) + ": use the library that was written with it");
  }
  const std::string_view payload = whole.substr(kHeaderBytes);
  const auto size = static_cast<size_t>(header.word());
  if (payload.size() < size) {
    throw refusal("is truncated: it has " + std::to_string(whole.size()) + " of " +
                  std::to_string(kHeaderBytes + size) + " bytes");
  }
  if (payload.size() > size || header.word() != checksum(payload)) {
    throw refusal("is damaged: its checksum is wrong");
  }
  try {
    read(payload, version);
  } catch (const std::runtime_error& error) {
    throw refusal(std::string("is damaged: ") + error.what());
  }
}

void Bundle::read(std::string_view payload, int64_t version) {
  Reader in(payload);
  const auto word = [&] { return in.word(); };
  ops_ = in.bytes();
  shapes_ = in.bytes();
  gpu_ = {std::string(in.bytes()), word(), word()};
  const auto pieces = in.list([&] { return in.bytes(); });
  for (size_t i = 1; version > 1 && i < pieces.size(); i += 2) cubins_[pieces[i - 1]] = pieces[i];
  entries_ = in.list([&] {
    Entry entry{in.bytes(), in.list(word), in.list(word), {}};
    entry.plans = version > 1 ? read_plans(in.bytes())
                              : read_exact_plans(in, pieces, entry.output_elements.size());
    return entry;
  });
}

const Bundle& Bundle::beside_library() {
  Dl_info library;
  if (!dladdr(kFileName, &library)) throw std::runtime_error("the library cannot find its folder");
  std::string path = library.dli_fname;
  path.replace(path.rfind('/') + 1, std::string::npos, kFileName);
  std::string content = read_file(path);

  static std::mutex mutex;
  static auto& known = *new std::list<Bundle>;
  const std::lock_guard lock(mutex);
  for (const Bundle& bundle : known) {
    if (bundle.content_ == content) return bundle;
  }
  return known.emplace_back(std::move(path), std::move(content));
}

void Bundle::check(const Interface& node) const {
  const auto is_for_node = [&](const Entry& entry) { return serves(entry, node); };
  if (std::none_of(entries_.begin(), entries_.end(), is_for_node)) {
    throw std::runtime_error(path_ + " has no such node, so it was compiled for another model");
  }
  // ORT says which GPU it uses only in a run, but a server should fail before it takes requests.
  for (int device = 0; device < cuda::device_count(); ++device) {
    if (runs_on(cuda::gpu_at(device))) return;
  }
  throw std::runtime_error(wrong_gpu(cuda::gpu_at(0)));
}

std::shared_ptr<Book> Bundle::book_for(const Interface& node) const {
  const auto book = std::make_shared<Book>();
  for (const Entry& entry : entries_) {
    if (!serves(entry, node)) continue;
    book->add(entry.plans);
    book->settle();
  }
  return book;
}

std::string Bundle::cubin(std::string_view digest) const {
  const auto found = cubins_.find(digest);
  if (found == cubins_.end()) throw std::runtime_error(path_ + " is damaged: a kernel is missing");
  return std::string(found->second);
}

void Bundle::adapt(Signature& signature) const {
  if (suitable_device_ != signature[kDeviceWord]) {
    const cuda::Gpu gpu = cuda::gpu_at(static_cast<int>(signature[kDeviceWord]));
    if (!runs_on(gpu)) throw std::runtime_error(wrong_gpu(gpu));
    suitable_device_ = signature[kDeviceWord];
  }
  const char* const forced = std::getenv("NVIDIA_TF32_OVERRIDE");
  if (forced && std::string_view(forced) == "0") signature[kTf32Word] = false;
}

std::string Bundle::why_none(const Interface& node, const Signature& signature) const {
  const auto unaligned = [](const char* role, size_t index) {
    return role + std::to_string(index) +
           " does not start at a multiple of 16 bytes, which a bundle's kernels need: bind memory "
           "that does";
  };
  TensorTypes inputs;
  auto word = signature.begin() + kFirstInputWord;
  for (size_t i = 0; i < node.inputs.size(); ++i) {
    const int64_t element = *word++, rank = *word++;
    inputs.push_back({element, {word, word + rank}});
    word += rank;
    if (!*word++) return unaligned("input ", i);
  }
  for (size_t i = 0; i < node.output_elements.size(); ++i) {
    if (!*word++) return unaligned("output ", i);
  }
  return path_ + " has no plan for the inputs " + describe(inputs) + ". It was compiled for " +
         std::string(shapes_);
}

// Plans are fitted to a number of multiprocessors too, but that affects only their speed.
bool Bundle::runs_on(const cuda::Gpu& gpu) const {
  return gpu.capability == gpu_.capability && gpu.shared_bytes >= gpu_.shared_bytes;
}

std::string Bundle::wrong_gpu(const cuda::Gpu& gpu) const {
  return path_ + " was compiled for " + describe(gpu_) + ", and this GPU is " + describe(gpu) +
         ": run `ort-triton compile` for it";
}

}  // namespace ort_triton
