// The signatures that got a provisional plan, and so want a better one.
//
// A thread of Python's takes them and brings the plans (ep/planning/background.py). A run that
// makes a wish only notes it, and takes no GIL.
#pragma once

#include <memory>

#include "book.h"

namespace ort_triton {

void wish(const std::shared_ptr<Book>& book, const Description& layer, const Signature& signature);

}  // namespace ort_triton
