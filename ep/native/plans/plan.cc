#include "plan.h"

#include "../host.h"
#include "../wire.h"

namespace ort_triton {

Plan::Plan(std::string_view message, size_t input_count, const CubinSource& cubins,
           bool is_provisional)
    : is_provisional_(is_provisional) {
  Reader in(message);
  const auto word = [&] { return in.word(); };
  const auto small = [&] { return static_cast<unsigned>(in.word()); };
  output_shapes_ = in.list([&] { return in.list(word); });
  scratch_bytes_ = static_cast<size_t>(in.word());

  const std::array<size_t, 4> counts{input_count, output_shapes_.size(), 1, 1};
  const auto argument = [&] {
    const Argument read{word(), word(), word()};
    const auto source = static_cast<size_t>(read.source);
    if (source >= counts.size() || static_cast<size_t>(read.index) >= counts[source]) {
      throw std::runtime_error("the plan refers to a tensor that the node does not have");
    }
    return read;
  };
  const auto size = [&] { return static_cast<uint64_t>(word()); };
  const auto axis = [&] { return cuda::MapLayout::Axis{size(), size(), small(), small()}; };
  const auto map = [&] { return Map{size(), {small(), small(), in.list(axis)}}; };
  launches_ = in.list([&] {
    const std::string_view digest = in.bytes(), name = in.bytes(), cubin = in.bytes();
    // A copy is aligned, as the driver expects.
    const auto image = [&] { return cubin.empty() ? cubins(digest) : std::string(cubin); };
    const cuda::Kernel kernel{digest, name, std::cref(image), small()};
    const cuda::LaunchShape shape{
        {small(), small(), small()}, small(), kernel.shared_bytes, word() != 0};
    Launch read{nullptr, {}, shape, in.list(argument), in.list(map)};
    if (shape.threads) {
      read.function = cuda::load(kernel);
    } else {
      read.digest = digest;
    }
    for (const auto& [position, layout] : read.maps) {
      if (position >= read.arguments.size() || layout.axes.size() > layout.kMaxRank) {
        throw std::runtime_error("the plan has an invalid tensor map");
      }
    }
    return read;
  });
  in_place_ = in.list([&] {
    const std::pair<size_t, size_t> read{size(), size()};
    if (read.first >= output_shapes_.size() || read.second >= input_count) {
      throw std::runtime_error("the plan refers to a tensor that the node does not have");
    }
    return read;
  });
}

cuda::Launch Plan::bind(size_t index, const Buffers& buffers) const {
  // The driver reads only as many bytes as a parameter has, so a little-endian word fits any.
  thread_local struct {
    std::vector<int64_t> values;
    std::vector<void*> parameters;
    std::vector<cuda::TensorMap> maps;
  } storage;
  auto& [values, parameters, maps] = storage;
  const Launch& launch = launches_[index];
  values.resize(launch.arguments.size());
  parameters.resize(launch.arguments.size());
  for (size_t i = 0; i < values.size(); ++i) {
    const auto& [source, position, value] = launch.arguments[i];
    values[i] = value;
    if (source != kLiteral) values[i] += reinterpret_cast<intptr_t>(buffers[source][position]);
    parameters[i] = &values[i];
  }
  maps.resize(launch.maps.size());
  for (size_t i = 0; i < maps.size(); ++i) {
    const auto& [position, layout] = launch.maps[i];
    cuda::encode(&maps[i], layout, values[position]);
    parameters[position] = &maps[i];
  }
  return {launch.function, launch.shape, parameters.data()};
}

void Plan::launch(const Buffers& buffers, cuda::Stream stream) const {
  for (size_t i = 0; i < size(); ++i) {
    if (!launches_[i].function) {
      interpret(i, buffers);
      continue;
    }
    cuda::launch(bind(i, buffers), stream);
    launch_count.fetch_add(1, std::memory_order_relaxed);
  }
}

void Plan::interpret(size_t index, const Buffers& buffers) const {
  const auto [function, shape, parameters] = bind(index, buffers);
  std::vector<int64_t> values(shape.grid.begin(), shape.grid.end());
  for (size_t i = 0; i < launches_[index].arguments.size(); ++i) {
    values.push_back(*static_cast<const int64_t*>(parameters[i]));
  }
  host::ask(host::kInterpret, Writer().bytes(launches_[index].digest).array(values));
}

}  // namespace ort_triton
