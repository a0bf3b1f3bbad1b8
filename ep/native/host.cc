#include "host.h"

#include <atomic>
#include <csignal>

namespace ort_triton::host {
namespace {

enum Outcome { kAnswered, kFailed, kInterrupted };

// A callback that dies never replies, so silence has to mean failure.
struct Reply {
  int outcome = kFailed;
  std::string message = "Python was interrupted before it could answer";
};

using Callback = void (*)(int question, const char* details, size_t size, Reply* reply);

std::atomic<Callback> callback{nullptr};

}  // namespace

bool is_attached() { return callback.load() != nullptr; }

std::string ask(Question question, const Writer& details) {
  const Callback answer = callback.load();
  if (!answer) throw std::runtime_error("only Python can do this, and it is not attached");
  Reply reply;
  answer(question, details.message().data(), details.message().size(), &reply);
  // Python cannot raise through ORT, so Ctrl-C is sent again for when the run has returned.
  if (reply.outcome == kInterrupted) std::raise(SIGINT);
  if (reply.outcome != kAnswered) throw std::runtime_error(reply.message);
  return std::move(reply.message);
}

std::string cubin_of(std::string_view digest) {
  std::string cubin = ask(kKernel, Writer().bytes(digest));
  if (cubin.empty()) throw MissingKernel();
  return cubin;
}

ORT_TRITON_EXPORT void ort_triton_attach(Callback answer) { callback = answer; }

ORT_TRITON_EXPORT void ort_triton_reply(Reply* reply, int outcome, const char* text, size_t size) {
  *reply = {outcome, {text, size}};
}

}  // namespace ort_triton::host
