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
#include <set>

#include "wire.h"

namespace ort_triton {
namespace {

constexpr char kFileName[] = "plans.bin";
constexpr std::string_view kMagic = "ort-triton plans";
constexpr int64_t kVersion = 1;
constexpr size_t kHeaderBytes = kMagic.size() + 3 * sizeof(int64_t);
constexpr size_t kMostShapesListed = 8;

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

bool fits(const TensorType& given, const TensorType& declared) {
  const auto size_fits = [](int64_t size, int64_t wanted) { return wanted < 0 || size == wanted; };
  return declared.sizes.empty() ||
         std::equal(given.sizes.begin(), given.sizes.end(), declared.sizes.begin(),
                    declared.sizes.end(), size_fits);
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
  if (const int64_t version = header.word(); version != kVersion) {
    throw refusal("has format version " + std::to_string(version) + ", and this library reads " +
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
    read(payload);
  } catch (const std::runtime_error& error) {
    throw refusal(std::string("is damaged: ") + error.what());
  }
}

void Bundle::read(std::string_view payload) {
  Reader in(payload);
  const auto word = [&] { return in.word(); };
  ops_ = in.bytes();
  shapes_ = in.bytes();
  gpu_ = {std::string(in.bytes()), word(), word()};
  const auto pieces = in.list([&] { return in.bytes(); });
  const auto piece = [&] {
    const auto index = static_cast<size_t>(word());
    if (index >= pieces.size()) throw std::runtime_error("a piece of a plan is missing");
    return pieces[index];
  };
  entries_ = in.list([&] {
    Entry entry{in.bytes(), in.list(word), in.list(word), {}};
    for (int64_t left = word(); left > 0; --left) {
      auto& plans = entry.plans[in.list([&] { return TensorType{word(), in.list(word)}; })];
      plans = {in.list(piece), in.list(piece)};
    }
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

std::string Bundle::plan(const Interface& node, const TensorTypes& inputs, int device,
                         bool tf32) const {
  if (const cuda::Gpu gpu = cuda::gpu_at(device); !runs_on(gpu)) {
    throw std::runtime_error(wrong_gpu(gpu));
  }
  const char* const forced = std::getenv("NVIDIA_TF32_OVERRIDE");
  if (forced && std::string_view(forced) == "0") tf32 = false;
  for (const Entry& entry : entries_) {
    if (!serves(entry, node)) continue;
    if (const auto found = entry.plans.find(inputs); found != entry.plans.end()) {
      std::string message;
      for (const std::string_view piece : found->second[tf32]) message += piece;
      return message;
    }
  }
  throw std::runtime_error(wrong_shapes(node, inputs));
}

// Plans are fitted to a number of multiprocessors too, but that affects only their speed.
bool Bundle::runs_on(const cuda::Gpu& gpu) const {
  return gpu.capability == gpu_.capability && gpu.shared_bytes >= gpu_.shared_bytes;
}

std::string Bundle::wrong_gpu(const cuda::Gpu& gpu) const {
  return path_ + " was compiled for " + describe(gpu_) + ", and this GPU is " + describe(gpu) +
         ": run `ort-triton compile` for it";
}

std::string Bundle::wrong_shapes(const Interface& node, const TensorTypes& inputs) const {
  std::set<TensorTypes> known;
  for (const Entry& entry : entries_) {
    if (!serves(entry, node)) continue;
    for (const auto& [types, plans] : entry.plans) {
      if (std::equal(types.begin(), types.end(), node.inputs.begin(), node.inputs.end(), fits)) {
        known.insert(types);
      }
    }
  }
  std::string listing;
  auto next = known.begin();
  for (size_t i = 0; i < std::min(known.size(), kMostShapesListed); ++i) {
    listing += (i ? "; " : "") + describe(*next++);
  }
  if (known.size() > kMostShapesListed) {
    listing += "; and " + std::to_string(known.size() - kMostShapesListed) + " more";
  }
  if (known.empty()) listing = "none: the model is another one, or those shapes never reached it";
  return path_ + " has no plan for the inputs " + describe(inputs) + ". It was compiled for " +
         std::string(shapes_) + ", and for this node it has " + listing;
}

}  // namespace ort_triton
