// How the gather's kernels share out their work. A block takes a patch of queries and a few groups,
// and a team of neighbouring lanes takes one query and group: a record. The block locates its
// records' points into a table, with neighbouring threads on neighbouring points so that their
// reads coalesce.
#pragma once

#include <bit>
#include <cstddef>

#include "cuda/device/backpropagate.h"
#include "cuda/device/patches.h"
#include "cuda/gather/anchors.h"

namespace deformkit::cuda {

// The gather always has two axes. This form takes any sizes and strides.
using WidePlanar = KernelForm<2, int64_t>;

template <class Index>
struct Record {
  Index image;  // Within the pass.
  Index query;  // Negative for a team that has no record.
  Index group;

  DEFORMKIT_DEVICE bool exists() const { return query >= 0; }
};

// Compilers differ on whether a derived struct's members go into its base's tail padding, and the
// host and the device must agree on a kernel's parameters.
static_assert(sizeof(GatherTensor) ==
              offsetof(GatherTensor, strides) + sizeof(GatherTensor::strides));

// A caller's tensor, from the pass's first image on.
struct RecordTensor : GatherTensor {
  ElementType type;
  Divisor rows;  // Splits an item into its row and its column.

  RecordTensor(const GatherTensor& tensor, int64_t first_image)
      : GatherTensor(tensor), type(dtype), rows(larger(columns, 1)) {
    if (data != nullptr) data += first_image * image_stride * element_size(dtype);
  }

  template <class Index>
  DEFORMKIT_DEVICE char* address(const Record<Index>& at) const {
    if (data == nullptr) return nullptr;
    const Division item = rows.divide(at.query);
    return reinterpret_cast<char*>(data) +
           record(at.image, item.quotient, item.remainder, at.group) * type.bytes;
  }

  // Where a point of `Width` elements starts in a record. The planar kernels' records are dense.
  template <class Form, int Width, class Byte>
  DEFORMKIT_DEVICE Byte* point_address(Byte* start, typename Form::Index index) const {
    if constexpr (std::is_same_v<Form, Planar>)
      return advance(start, index, Width * type.bytes);
    else
      return start + point(index) * type.bytes;
  }

  template <class Form, class Byte>
  DEFORMKIT_DEVICE Byte* y_address(Byte* x) const {
    if constexpr (std::is_same_v<Form, Planar>)
      return advance(x, 1, type.bytes);
    else
      return x + strides[2] * type.bytes;
  }
};

template <class Form, class Real>
struct GatherTiles {
  using Index = typename Form::Index;
  using Table = SharedTable<Footprint<Form, Real>>;

  // What any thread needs to locate a record's points. Without a record, `origin` is negative.
  struct alignas(16) Place {
    const char* coordinates;
    const char* weights;
    Index origin[2];
  };

  RecordTensor coordinates;
  RecordTensor weights;
  const KernelAnchor<Index, Real>* anchors;
  int team_bits;
  int records;
  int group_bits;  // A block takes 2^group_bits groups.
  Patches<Index> patches;
  Divisor group_tiles;
  BasicDivisor<Index> queries;
  BasicDivisor<Index> columns;
  Index stride[2];
  Index points;
  float edge;
  // The table holds this many points of each record, and is filled again for the next ones.
  int table_points;
  // `item * slot_scale >> kSlotShift` is `item / table_points`. It is exact while `item *
  // table_points` is below 2^20, and 48 KiB hold at most 1536 items, of at most 47 points a record.
  static constexpr int kSlotShift = 20;
  int slot_scale;
  int record_entries;  // An odd number, so that neighbouring teams read different banks.
  int entries;

  // The kernel adds `record_bytes` of shared memory to each record and `entry_bytes` to each entry.
  GatherTiles(const GatherCall& call, Range images, const KernelAnchor<Index, Real>* point_anchors,
              int team, int record_bytes = 0, int entry_bytes = 0)
      : coordinates(call.tensors().coordinates, images.begin),
        weights(call.tensors().weights, images.begin),
        anchors(point_anchors),
        team_bits(team),
        records(kBlockThreads >> team),
        // The largest power of two that divides the groups and keeps a query within 8 lanes.
        group_bits(std::countr_zero(
            static_cast<std::uint64_t>(call.shape().groups | kMaxPixelLanes >> team))),
        // Attention's queries lie on no grid.
        patches(images.size() * call.shape().queries(),
                call.shape().is_attention ? 1 : call.shape().axes[1].output, records >> group_bits),
        group_tiles(call.shape().groups >> group_bits),
        queries(call.shape().queries()),
        columns(call.shape().axes[1].output),
        stride{static_cast<Index>(call.shape().axes[0].stride),
               static_cast<Index>(call.shape().axes[1].stride)},
        points(static_cast<Index>(call.shape().points())),
        edge(edge_fraction(call.shape().edge_gradient)),
        record_bytes_(record_bytes + static_cast<int>(sizeof(Place))),
        entry_bytes_(entry_bytes + static_cast<int>(sizeof(Footprint<Form, Real>))) {
    const int64_t fitting = (kDefaultSharedBytes / records - record_bytes_) / entry_bytes_;
    const int64_t odd = fitting - 1 + fitting % 2;
    table_points = static_cast<int>(ceil_div(points, ceil_div(points, odd)));
    slot_scale = (1 << kSlotShift) / table_points + 1;
    record_entries = table_points | 1;
    entries = records * record_entries;
  }

  int64_t blocks() const { return patches.size() * group_tiles.value(); }
  int64_t shared_bytes() const { return records * record_bytes_ + entries * entry_bytes_; }

  DEFORMKIT_DEVICE Place* places() const { return reinterpret_cast<Place*>(shared_memory()); }
  DEFORMKIT_DEVICE Table table() const { return {places() + records, entries}; }

  DEFORMKIT_DEVICE Team team() const {
    return {1 << team_bits, thread_index() & ((1 << team_bits) - 1)};
  }
  DEFORMKIT_DEVICE int own_slot() const { return thread_index() >> team_bits; }
  DEFORMKIT_DEVICE int own_entry() const { return own_slot() * record_entries; }

  DEFORMKIT_DEVICE int points_from(Index first) const {
    return points - first < table_points ? static_cast<int>(points - first) : table_points;
  }

  // Finds the team's record, and publishes its place for the next fill().
  DEFORMKIT_DEVICE Record<Index> open(int64_t block) const {
    const Division tile = group_tiles.divide(block);
    const Index index = patches.pixel(static_cast<Index>(tile.quotient), own_slot() >> group_bits);
    Record<Index> record{0, -1, 0};
    Place place{.origin = {-1}};
    if (index >= 0) {
      const BasicDivision<Index> by_images = queries.divide(index);
      const BasicDivision<Index> at = columns.divide(by_images.remainder);
      record = {by_images.quotient, by_images.remainder,
                (static_cast<Index>(tile.remainder) << group_bits) +
                    (own_slot() & ((1 << group_bits) - 1))};
      place = {coordinates.address(record),
               weights.address(record),
               {at.quotient * stride[0], at.remainder * stride[1]}};
    }
    if (team().member == 0) places()[own_slot()] = place;
    return record;
  }

  // Calls `visit(entry, slot, point, anchor, sample)` for this thread's share of the table.
  template <class Visit>
  DEFORMKIT_DEVICE void for_each_own_entry(Index first, Visit visit) const {
    const int count = points_from(first);
    DEFORMKIT_NO_UNROLL
    for (int item = thread_index(); item < records * table_points; item += kBlockThreads) {
      const int slot = item * slot_scale >> kSlotShift;
      const int place_in_record = item - slot * table_points;
      const Place place = places()[slot];
      if (place_in_record >= count || place.origin[0] < 0) continue;
      const Index point = first + place_in_record;
      const KernelAnchor<Index, Real> anchor = anchors[point];
      visit(slot * record_entries + place_in_record, slot, point, anchor,
            sample(place, point, anchor));
    }
  }

  // Every thread of the block must make the call. Entries without a record stay unwritten.
  DEFORMKIT_DEVICE void fill(Index first) const {
    sync_block();
    for_each_own_entry(first, [&](int entry, int, Index, const auto& anchor, const auto& found) {
      table().put(entry, Footprint<Form, Real>::of(found, anchor.size, anchor.first_pixel));
    });
    sync_block();
  }

 private:
  DEFORMKIT_DEVICE ScaledSample<Form, Real> sample(const Place& place, Index point,
                                                   const KernelAnchor<Index, Real>& anchor) const {
    const ElementType type = coordinates.type;
    const char* x = coordinates.point_address<Form, 2>(place.coordinates, point);
    const char* y = coordinates.y_address<Form>(x);
    const char* weight = weights.point_address<Form, 1>(place.weights, point);
    const RawElement<Real> raw[] = {type.load_raw<Real>(y), type.load_raw<Real>(x),
                                    weights.type.template load_raw<Real>(weight)};
    const Index base[] = {place.origin[0] + anchor.base[0], place.origin[1] + anchor.base[1]};
    const Real offset[] = {anchor.scale[0] * type.convert(raw[0]) + anchor.bias[0],
                           anchor.scale[1] * type.convert(raw[1]) + anchor.bias[1]};
    return {locate<2>(base, offset, anchor.size, edge), weights.type.convert(raw[2])};
  }

  int record_bytes_;
  int entry_bytes_;
};

}  // namespace deformkit::cuda
