// Threads that help to copy, since one core moves a fraction of what the bus can.
#pragma once

#include <functional>

namespace ort_triton::transfers {

// Calls `work` on this thread, and on up to `helpers` others that come free in the meantime. So it
// must return only when nothing is left to start, and must not throw. Returns once all calls have.
void share(size_t helpers, const std::function<void()>& work);

}  // namespace ort_triton::transfers
