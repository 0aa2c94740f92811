#include "core/checks.h"

#include <algorithm>
#include <cstdint>

namespace deformkit {
namespace {

bool is_empty(const Sizes& sizes) {
  const auto* end = sizes.values.begin() + sizes.rank;
  return std::find(sizes.values.begin(), end, 0) != end;
}

bool is_aligned(const void* data, int bytes) {
  return reinterpret_cast<std::uintptr_t>(data) % bytes == 0;
}

}  // namespace

int64_t capped_product(int64_t a, int64_t b) {
  int64_t product = 0;
  return __builtin_mul_overflow(a, b, &product) || product > kSizeLimit ? kSizeLimit + 1 : product;
}

const char* dtype_name(DType dtype) {
  switch (dtype) {
    case DType::kFloat16:
      return "float16";
    case DType::kBFloat16:
      return "bfloat16";
    case DType::kFloat32:
      return "float32";
    case DType::kFloat64:
      return "float64";
  }
  return "an unknown dtype";
}

std::string to_text(const Sizes& sizes) {
  std::string text = "(";
  for (int axis = 0; axis < std::min(sizes.rank, kMaxRank); ++axis) {
    text += concat(axis > 0 ? ", " : "", sizes[axis]);
  }
  return text + (sizes.rank > kMaxRank ? ", ...)" : ")");
}

void check_tensor(const char* op, const char* name, const ConstView& view, int rank,
                  const char* layout) {
  if (view.dtype < DType::kFloat16 || view.dtype > DType::kFloat64) {
    fail(op, name, " has dtype code ", static_cast<int>(view.dtype),
         ", which is not a DType. The view is probably uninitialised.");
  }
  if (view.sizes.rank != rank) {
    const bool lacks_batch =
        view.sizes.rank == rank - 1 && std::string(layout).starts_with("(batch");
    fail(op, name, " must have ", rank, rank == 1 ? " dimension " : " dimensions ", layout,
         " but has ", view.sizes.rank, ": its shape is ", view.sizes, ".",
         lacks_batch ? " A single sample needs a batch axis: use unsqueeze(0)."
                     : " Check the order of the arguments.");
  }
  int64_t elements = 1;
  for (int axis = 0; axis < rank; ++axis) {
    if (view.sizes[axis] < 0) {
      fail(op, name, " has shape ", view.sizes, ", but no size may be negative.");
    }
    elements = capped_product(elements, larger(view.sizes[axis], 1));
  }
  if (elements > kSizeLimit) {
    fail(op, name, " has shape ", view.sizes, ", which is too large: the limit is 2^48 elements.");
  }
}

void check_not_empty(const char* op, const char* name, const Sizes& sizes, int first_axis) {
  for (int axis = first_axis; axis < sizes.rank; ++axis) {
    if (sizes[axis] > 0) continue;
    fail(op, name, " has shape ", sizes, ", but only the batch may be empty. ",
         "A slice or an earlier layer probably left nothing.");
  }
}

void check_length(const char* op, const char* name, std::size_t length, int expected,
                  const char* meaning) {
  if (length == static_cast<std::size_t>(expected)) return;
  fail(op, name, " must have ", expected, " values (", meaning, ") but has ",
       static_cast<int64_t>(length), ".");
}

void check_matches(const char* op, const char* name, const ConstView& view, const char* model,
                   const Sizes& sizes, DType dtype) {
  if (view.sizes.rank != sizes.rank ||
      !std::equal(sizes.values.begin(), sizes.values.begin() + sizes.rank,
                  view.sizes.values.begin())) {
    fail(op, name, " has shape ", view.sizes, " but must have the shape of ", model, ", ", sizes,
         ". It probably belongs to another call.");
  }
  if (view.dtype != dtype) {
    fail(op, name, " is ", view.dtype, " but must have the dtype of ", model, ", ", dtype, ".");
  }
}

void check_coordinate_dtype(const char* op, const char* name, DType dtype, const char* sampled_name,
                            DType sampled) {
  if ((dtype == DType::kFloat64) == (sampled == DType::kFloat64)) return;
  fail(op, name, " is ", dtype, " but ", sampled_name, " is ", sampled, ", so it must be ",
       sampled == DType::kFloat64 ? "float64. Convert it with .double()."
                                  : "float32, float16 or bfloat16. Data from NumPy is float64 by "
                                    "default: convert it with .float().");
}

void check_readable(const char* op, const char* name, const ConstView& view) {
  if (is_empty(view.sizes)) return;
  if (view.data == nullptr) {
    fail(op, name, " has shape ", view.sizes, " but no memory: its data pointer is null.");
  }
  if (!is_aligned(view.data, element_size(view.dtype))) {
    fail(op, name, " must be aligned to its ", element_size(view.dtype),
         "-byte elements, but is not. It probably starts at an odd place in a byte buffer.");
  }
  for (int axis = 0; axis < view.sizes.rank; ++axis) {
    const int64_t stride = view.strides[axis];
    if (view.sizes[axis] == 1) continue;
    if (stride < -kSizeLimit ||
        capped_product(stride < 0 ? -stride : stride, view.sizes[axis] - 1) > kSizeLimit) {
      fail(op, name, " has stride ", stride, " on axis ", axis,
           ", which spans more than the limit of 2^48 elements.");
    }
  }
}

void check_writable(const char* op, const char* name, const View& view) {
  check_readable(op, name, view);
  if (is_empty(view.sizes)) return;
  for (int axis = 0; axis < view.sizes.rank; ++axis) {
    if (view.sizes[axis] > 1 && view.strides[axis] == 0) {
      fail(op, name, " is written, so its elements must be distinct, but it has stride 0 on axis ",
           axis, ". Its strides were probably never set: see contiguous_view.");
    }
  }
}

void check_fits_plan(const char* op, const char* name, const std::optional<ConstView>& view,
                     const std::optional<ConstView>& planned, int alignment) {
  const char* advice = "Make another plan for these tensors.";
  if (view.has_value() != planned.has_value()) {
    fail(op, name,
         view ? " is given but the plan was made without it. "
              : " is missing but the plan was made with it. ",
         advice);
  }
  if (!view || !planned) return;
  check_matches(op, name, *view, "the planned one", planned->sizes, planned->dtype);
  if (is_empty(view->sizes)) return;
  for (int axis = 0; axis < view->sizes.rank; ++axis) {
    if (view->sizes[axis] == 1 || view->strides[axis] == planned->strides[axis]) continue;
    fail(op, name, " has stride ", view->strides[axis], " on axis ", axis,
         " but the plan was made for stride ", planned->strides[axis], ". ", advice);
  }
  if (is_aligned(planned->data, alignment) && !is_aligned(view->data, alignment)) {
    fail(op, name, " must be aligned to ", alignment,
         " bytes, as the planned one was, but is not. ", advice);
  }
}

void check_workspace(const char* op, Workspace workspace, int64_t needed_bytes) {
  const std::size_t bytes = workspace.data == nullptr ? 0 : workspace.bytes;
  if (bytes < static_cast<std::size_t>(needed_bytes)) {
    fail(op, "workspace has ", static_cast<int64_t>(bytes), " bytes but this call needs ",
         needed_bytes, ". Ask the plan for its size.");
  }
}

}  // namespace deformkit
