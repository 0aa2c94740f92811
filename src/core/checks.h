// Checks and parts of messages that every operator's validation shares.
#pragma once

#include <optional>
#include <string>

#include "core/arithmetic.h"
#include "deformkit/error.h"
#include "deformkit/view.h"

namespace deformkit {

// The largest size, option or element count. No machine holds such a tensor, and it leaves 15 bits
// for element sizes, borders and corners, so arithmetic on checked sizes cannot overflow.
inline constexpr int64_t kSizeLimit = int64_t{1} << 48;

// The product of two non-negative numbers, or kSizeLimit + 1 if it is larger than that.
int64_t capped_product(int64_t a, int64_t b);

const char* dtype_name(DType dtype);

inline std::string to_text(const std::string& text) { return text; }
inline std::string to_text(const char* text) { return text; }
inline std::string to_text(int64_t number) { return std::to_string(number); }
inline std::string to_text(DType dtype) { return dtype_name(dtype); }
std::string to_text(const Sizes& sizes);

template <class... Parts>
std::string concat(const Parts&... parts) {
  return (to_text(parts) + ...);
}

// Throws with the operator's name in front of the message.
template <class Exception = Error, class... Parts>
[[noreturn]] void fail(const char* op, const Parts&... parts) {
  throw Exception(concat(op, ": ", parts...));
}

// The view has a known dtype and `rank` dimensions, which `layout` names, within kSizeLimit.
void check_tensor(const char* op, const char* name, const ConstView& view, int rank,
                  const char* layout);

// No size from `first_axis` on is 0.
void check_not_empty(const char* op, const char* name, const Sizes& sizes, int first_axis);

// A list has the `expected` number of values, which `meaning` explains.
void check_length(const char* op, const char* name, std::size_t length, int expected,
                  const char* meaning);

// The view has exactly these sizes and this dtype, which are those of `model`.
void check_matches(const char* op, const char* name, const ConstView& view, const char* model,
                   const Sizes& sizes, DType dtype);

// A tensor of positions or sample weights is float64 if and only if the sampled tensor is.
void check_coordinate_dtype(const char* op, const char* name, DType dtype, const char* sampled_name,
                            DType sampled);

// The address and strides of a view whose sizes were checked. A written one has no stride of 0.
void check_readable(const char* op, const char* name, const ConstView& view);
void check_writable(const char* op, const char* name, const View& view);

// A view can stand in for the one that a plan was made for: both are absent, or they have the same
// sizes, dtype and strides. If the planned address is a multiple of `alignment`, so is the view's.
void check_fits_plan(const char* op, const char* name, const std::optional<ConstView>& view,
                     const std::optional<ConstView>& planned, int alignment);

void check_workspace(const char* op, Workspace workspace, int64_t needed_bytes);

}  // namespace deformkit
