// Messages between this library and Python: 64-bit words and length-prefixed bytes.
// ep/host/wire.py is the other end.
#pragma once

#include <cstdint>
#include <cstring>
#include <stdexcept>
#include <string>
#include <string_view>
#include <vector>

namespace ort_triton {

class Writer {
 public:
  Writer& word(int64_t value) {
    message_.append(reinterpret_cast<const char*>(&value), sizeof value);
    return *this;
  }

  Writer& bytes(std::string_view value) {
    return word(static_cast<int64_t>(value.size())).append(value);
  }

  // Continues with what another Writer wrote.
  Writer& append(std::string_view part) {
    message_ += part;
    return *this;
  }

  template <typename T>
  Writer& array(const std::vector<T>& values) {
    return bytes({reinterpret_cast<const char*>(values.data()), values.size() * sizeof(T)});
  }

  const std::string& message() const { return message_; }

 private:
  std::string message_;
};

class Reader {
 public:
  explicit Reader(std::string_view message) : rest_(message) {}

  int64_t word() {
    int64_t value;
    std::memcpy(&value, take(sizeof value).data(), sizeof value);
    return value;
  }

  std::string_view bytes() { return take(static_cast<size_t>(word())); }

  // A count, then that many items.
  template <typename ReadItem>
  auto list(ReadItem read_item) {
    std::vector<decltype(read_item())> items;
    for (int64_t left = word(); left > 0; --left) items.push_back(read_item());
    return items;
  }

 private:
  std::string_view take(size_t count) {
    if (count > rest_.size()) throw std::runtime_error("a message to the library is cut short");
    std::string_view taken = rest_.substr(0, count);
    rest_.remove_prefix(count);
    return taken;
  }

  std::string_view rest_;
};

}  // namespace ort_triton
