// Copies a gather's records between a caller's tensor and packed memory in the compute type.
#pragma once

#include "core/gather.h"
#include "cpu/simd/convert.h"

namespace deformkit::cpu::DEFORMKIT_ISA_NAMESPACE {

// The records of one image and group.
struct Records {
  int64_t image;
  int64_t group;
  Range items;
};

// Records that will soon be needed. A group's lie too far apart for the hardware's prefetcher, and
// fetching a tile's all at once only moves the wait, so the inner loops fetch a few for each query.
class RecordLookahead {
 public:
  // A stream that is not used stays on a line that is cached anyway, and so needs no test.
  DEFORMKIT_INLINE explicit RecordLookahead(const void* cached) {
    const auto address = reinterpret_cast<std::uintptr_t>(cached);
    for (Stream& stream : streams_) stream = {address, address, 0};
  }

  // Records beyond the tensor do no harm.
  DEFORMKIT_INLINE void add(const GatherTensor& tensor, int64_t image, int64_t item,
                            int64_t group) {
    const auto size = static_cast<std::uintptr_t>(element_size(tensor.dtype));
    const std::uintptr_t first =
        reinterpret_cast<std::uintptr_t>(tensor.data) + tensor.record(image, item, group) * size;
    streams_[count_++] = {first, first + tensor.width() * size - 1, tensor.column_stride * size};
  }

  DEFORMKIT_INLINE void fetch(int64_t index) const {
    DEFORMKIT_UNROLL
    for (const Stream& stream : streams_) {
      __builtin_prefetch(reinterpret_cast<const void*>(stream.first + index * stream.step));
      __builtin_prefetch(reinterpret_cast<const void*>(stream.last + index * stream.step));
    }
  }

 private:
  struct Stream {
    std::uintptr_t first;
    std::uintptr_t last;
    std::uintptr_t step;
  };

  Stream streams_[4];
  int count_ = 0;
};

template <bool Write, int Lanes, class Element, class Real>
DEFORMKIT_INLINE void move_lanes(Element* elements, Real* packed) {
  if constexpr (Write) {
    store_real(elements, load<Lanes>(packed));
  } else {
    store(packed, load_real<Lanes>(elements));
  }
}

template <bool Write, int Lanes, class Element, class Real>
DEFORMKIT_INLINE void move_dense(Element* record, int64_t step, int64_t count, int64_t width,
                                 Real* packed) {
  // The last vector may overlap the one before.
  const int64_t last = width - Lanes;
  const auto each_record = [&](auto move_rest) {
    for (int64_t item = 0; item < count; ++item) {
      move_rest(record + item * step, packed + item * width);
      move_lanes<Write, Lanes>(record + item * step + last, packed + item * width + last);
    }
  };
  // Most records are this short, and a loop over their vectors would double the work.
  if (last <= 2 * Lanes) {
    const int64_t middle = smaller(Lanes, last);
    return each_record([&](Element* elements, Real* values) {
      move_lanes<Write, Lanes>(elements, values);
      move_lanes<Write, Lanes>(elements + middle, values + middle);
    });
  }
  each_record([&](Element* elements, Real* values) {
    for (int64_t at = 0; at < last; at += Lanes)
      move_lanes<Write, Lanes>(elements + at, values + at);
  });
}

template <bool Write, class Element, class Real>
DEFORMKIT_INLINE void move_strided(const GatherTensor& tensor, Element* record, int64_t count,
                                   Real* packed) {
  // A few items at a time, with the items innermost: they are often what is adjacent in memory.
  constexpr int64_t kItems = 16;
  const int64_t width = tensor.width();
  const int64_t step = tensor.column_stride;
  for (int64_t first = 0; first < count; first += kItems) {
    const int64_t end = smaller(first + kItems, count);
    Real* column = packed;
    for (int64_t level = 0; level < tensor.sizes[0]; ++level) {
      for (int64_t point = 0; point < tensor.sizes[1]; ++point) {
        for (int64_t axis = 0; axis < tensor.sizes[2]; ++axis, ++column) {
          Element* elements = record + (level * tensor.strides[0] + point * tensor.strides[1] +
                                        axis * tensor.strides[2]);
          for (int64_t item = first; item < end; ++item) {
            move_lanes<Write, 1>(elements + item * step, column + item * width);
          }
        }
      }
    }
  }
}

template <bool Write, class Real>
DEFORMKIT_NOINLINE void move_records(const GatherTensor& tensor, const Records& records,
                                     Real* packed) {
  constexpr int kHalf = kLanes<Real> / 2;
  const int64_t width = tensor.width();
  with_elements<Real>(tensor.data, tensor.dtype, [&](auto* data) {
    for (int64_t item = records.items.begin; item < records.items.end;) {
      const int64_t column = item < tensor.columns ? item : item % tensor.columns;
      const int64_t count = smaller(tensor.columns - column, records.items.end - item);
      auto* record = data + tensor.record(records.image, item, records.group);
      if (tensor.dense && width >= kLanes<Real>) {
        move_dense<Write, kLanes<Real>>(record, tensor.column_stride, count, width, packed);
      } else if (tensor.dense && width >= kHalf) {
        move_dense<Write, kHalf>(record, tensor.column_stride, count, width, packed);
      } else {
        move_strided<Write>(tensor, record, count, packed);
      }
      item += count;
      packed += count * width;
    }
  });
}

template <class Real>
DEFORMKIT_INLINE void read_records(const GatherTensor& tensor, const Records& records, Real* to) {
  move_records<false>(tensor, records, to);
}

// One record, without the set-up that pays only for many.
template <class Real>
DEFORMKIT_INLINE void read_record(const GatherTensor& tensor, int64_t image, int64_t item,
                                  int64_t group, Real* to) {
  if (!tensor.dense || tensor.width() < kLanes<Real>) {
    return read_records(tensor, {image, group, {item, item + 1}}, to);
  }
  with_elements<Real>(tensor.data, tensor.dtype, [&](auto* data) {
    move_dense<false, kLanes<Real>>(data + tensor.record(image, item, group), 0, 1, tensor.width(),
                                    to);
  });
}

template <class Real>
DEFORMKIT_INLINE void write_records(const GatherTensor& tensor, const Records& records,
                                    Real* from) {
  move_records<true>(tensor, records, from);
}

}  // namespace deformkit::cpu::DEFORMKIT_ISA_NAMESPACE
