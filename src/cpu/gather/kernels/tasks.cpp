// The kernels of aggregation and attention for one instruction set.
#include "cpu/gather/kernels/channels.h"
#include "cpu/gather/kernels/records.h"

namespace deformkit::cpu {
namespace DEFORMKIT_ISA_NAMESPACE {

// The image and group of `task`, and its part of `items`.
DEFORMKIT_INLINE Records task_records(const GatherPlan& plan, int64_t task, int64_t items) {
  const int64_t unit = task / plan.query_parts;
  return {unit / plan.shape.groups, unit % plan.shape.groups,
          even_part(items, plan.query_parts, task % plan.query_parts)};
}

// Where the pixels start in plane `index` of the value's gradient.
template <class Real>
DEFORMKIT_INLINE Real* sum_plane(const GatherJob& job, int64_t index) {
  return region<Real>(job.workspace, job.plan.regions.sums + index * job.plan.plane_bytes) +
         kSpareRows * job.plan.shape.channels;
}

template <class Real>
class GatherTask {
 public:
  GatherTask(const GatherJob& job, int64_t task, int worker)
      : job_(job),
        plan_(job.plan),
        tensors_(job.tensors),
        scratch_(job.workspace + plan_.regions.workers + worker * plan_.worker_bytes),
        own_(task_records(plan_, task, plan_.shape.queries())),
        tile_(plan_, scratch_) {
    // Two things are read without having been written: attention's origins, and the samples that
    // pad a vector.
    clear(tile_.origins, plan_.worker_regions.cells - plan_.worker_regions.origins);
    clear(tile_.coordinates, 2 * tile_.stride);
    clear(tile_.weights, tile_.stride);
  }

  void forward() {
    const Pixels value = value_pixels();
    for_each_tile([&](const Records& queries) {
      const RecordLookahead lookahead = next_reads(queries);
      visit_value(value, [&](auto block, int64_t channel) {
        block.blend(tile_, value.first, channel, lookahead);
      });
      write_records(tensors_.output, queries, tile_.outputs);
    });
  }

  void backward(const GatherWanted& wanted, int64_t sum_index) {
    Real* sums = wanted.value ? cleared_plane(sum_plane<Real>(job_, sum_index), true) : nullptr;
    const Pixels value = wanted.dots() ? value_pixels() : Pixels{};
    for_each_tile([&](const Records& queries) {
      read_records(tensors_.output, queries, tile_.outputs);
      if (wanted.dots()) {
        const RecordLookahead lookahead = next_reads(queries);
        clear(tile_.dots, 4 * tile_.stride);
        visit_value(value, [&](auto block, int64_t channel) {
          block.dot(tile_, value.first, channel, lookahead);
        });
      }
      if (wanted.value) {
        const RecordLookahead lookahead =
            wanted.dots() ? next_writes(queries) : next_reads(queries);
        const Pixels target = plane_pixels(sums);
        // Corners that were found in one whole plane serve any other.
        if (!wanted.dots() || plan_.staging != Staging::kPlane) find_corners_in(target);
        visit_corners(target, [&](auto block, int64_t channel) {
          block.scatter(tile_, target.first, channel, lookahead);
        });
      }
      if (wanted.dots()) finish_gradients(job_, tile_);
      if (wanted.coordinates) write_records(tensors_.grad_coordinates, queries, tile_.coordinates);
      if (wanted.weights) write_records(tensors_.grad_weights, queries, tile_.weights);
    });
    if (wanted.value && plan_.query_parts == 1) {
      write_records(tensors_.grad_value, all_pixels(), sums);
    }
  }

 private:
  // The next tile's inputs, and as many of the pixels that the next task will stage.
  RecordLookahead next_reads(const Records& queries) const {
    const bool last_group = own_.group + 1 == plan_.shape.groups;
    const int64_t next_image = own_.image + (last_group ? 1 : 0);
    const int64_t next_group = last_group ? 0 : own_.group + 1;
    const bool last_tile = queries.items.end == plan_.shape.queries();
    RecordLookahead lookahead(this);
    for (const GatherTensor* tensor :
         {&tensors_.coordinates, &tensors_.weights, &tensors_.output}) {
      lookahead.add(*tensor, last_tile ? next_image : own_.image, last_tile ? 0 : queries.items.end,
                    last_tile ? next_group : own_.group);
    }
    if (plan_.staging == Staging::kPlane && queries.items.begin < plan_.shape.pixels) {
      lookahead.add(tensors_.value, next_image, queries.items.begin, next_group);
    }
    return lookahead;
  }

  // This tile's gradients, and as many of the pixels that this task will end by writing.
  RecordLookahead next_writes(const Records& queries) const {
    RecordLookahead lookahead(this);
    const auto add = [&](bool wanted, const GatherTensor& tensor) {
      if (wanted) lookahead.add(tensor, own_.image, queries.items.begin, own_.group);
    };
    add(plan_.wanted.coordinates, tensors_.grad_coordinates);
    add(plan_.wanted.weights, tensors_.grad_weights);
    add(queries.items.begin < plan_.shape.pixels, tensors_.grad_value);
    return lookahead;
  }

  Records all_pixels() const { return {own_.image, own_.group, {0, plan_.shape.pixels}}; }

  Real* cleared_plane(Real* pixels, bool whole) const {
    clear(pixels - kSpareRows * tile_.channels,
          (kSpareRows + (whole ? plan_.shape.pixels : 0)) * tile_.channels);
    return pixels;
  }

  Pixels plane_pixels(Real* pixels) const {
    return {reinterpret_cast<std::uintptr_t>(pixels), tile_.channels * int64_t{sizeof(Real)},
            reinterpret_cast<std::uintptr_t>(pixels - kSpareRows * tile_.channels), true};
  }

  Pixels value_pixels() const {
    const GatherTensor& value = tensors_.value;
    Real* plane = region<Real>(scratch_, plan_.worker_regions.plane) + kSpareRows * tile_.channels;
    const Pixels staged = plane_pixels(cleared_plane(plane, false));
    if (plan_.staging == Staging::kPlane) read_records(value, all_pixels(), plane);
    if (plan_.staging != Staging::kNone) return staged;
    const Real* first = region<Real>(value.data, 0) + value.record(own_.image, 0, own_.group);
    return {reinterpret_cast<std::uintptr_t>(first), value.column_stride * int64_t{sizeof(Real)},
            staged.spare_rows, false};
  }

  template <class Use>
  DEFORMKIT_INLINE void for_each_tile(Use&& use) {
    for (int64_t query = own_.items.begin; query < own_.items.end; query += plan_.tile_queries) {
      tile_.queries = smaller(plan_.tile_queries, own_.items.end - query);
      const Records queries{own_.image, own_.group, {query, query + tile_.queries}};
      read_records(tensors_.coordinates, queries, tile_.coordinates);
      read_records(tensors_.weights, queries, tile_.weights);
      with_gather_index<Real>(
          plan_, [&](auto index) { locate_samples<decltype(index)>(job_, tile_, query); });
      use(queries);
    }
  }

  // Calls `use(Index(), Corner())` with the types that address `pixels`.
  template <class Use>
  DEFORMKIT_INLINE void with_corner_types(const Pixels& pixels, Use&& use) const {
    with_gather_index<Real>(plan_, [&](auto index) {
      // Only a plane has its spare rows within reach of 32 bits.
      pixels.is_plane ? use(index, index) : use(index, int64_t{});
    });
  }

  void find_corners_in(const Pixels& pixels) const {
    with_corner_types(pixels, [&](auto index, auto corner) {
      find_corners<decltype(index), decltype(corner)>(job_, tile_, pixels);
    });
  }

  // Copies the tile's corners into `plane`, one after another, and points the tile at the copies.
  DEFORMKIT_NOINLINE void stage_corners(const Pixels& plane) const {
    // With this stride a corner is its pixel's number, or else negative and in the spare rows.
    find_corners_in({plane.first, 1, plane.spare_rows, true});
    with_gather_index<Real>(plan_, [&](auto index) {
      using Corner = decltype(index);
      int64_t filled = 0;
      for (int64_t sample = 0; sample < tile_.queries * tile_.points; ++sample) {
        for (int64_t corner = 0; corner < 4; ++corner) {
          Corner& place = region<Corner>(tile_.corners, 0)[corner * tile_.stride + sample];
          if (place < 0) continue;
          read_record(tensors_.value, own_.image, place, own_.group,
                      reinterpret_cast<Real*>(plane.first + filled));
          place = static_cast<Corner>(filled);
          filled += plane.stride;
        }
      }
    });
  }

  // Calls `use(block, channel)` for each block of channels. The tile's corners are in `pixels`.
  template <class Use>
  DEFORMKIT_INLINE void visit_corners(const Pixels& pixels, Use&& use) const {
    with_corner_types(pixels, [&](auto /*index*/, auto corner) {
      for_channel_blocks<Real, decltype(corner)>(tile_.channels, use);
    });
  }

  template <class Use>
  DEFORMKIT_INLINE void visit_value(const Pixels& value, Use&& use) const {
    plan_.staging == Staging::kCorners ? stage_corners(value) : find_corners_in(value);
    visit_corners(value, use);
  }

  const GatherJob& job_;
  const GatherPlan& plan_;
  const GatherTensors& tensors_;
  std::byte* scratch_;
  Records own_;
  GatherTile<Real> tile_;
};

template <class Real>
void run_gather_task(const GatherJob& job, int64_t task, int worker) {
  GatherTask<Real> work(job, task, worker);
  if (!job.plan.is_backward) return work.forward();
  work.backward(job.plan.wanted, job.plan.query_parts > 1 ? task : worker);
}

template <class Real>
void join_parts(const GatherJob& job, int64_t task) {
  const GatherPlan& plan = job.plan;
  const Records pixels = task_records(plan, task, plan.shape.pixels);
  const int64_t first_part = task - task % plan.query_parts;
  const int64_t start = pixels.items.begin * plan.shape.channels;
  const int64_t count = pixels.items.size() * plan.shape.channels;
  Real* total = sum_plane<Real>(job, first_part) + start;
  for (int64_t part = 1; part < plan.query_parts; ++part) {
    const Real* sums = sum_plane<Real>(job, first_part + part) + start;
    DEFORMKIT_VECTORISE
    for (int64_t i = 0; i < count; ++i) total[i] += sums[i];
  }
  write_records(job.tensors.grad_value, pixels, total);
}

template <class Real>
constexpr GatherKernels kGatherKernels = {spread_anchors<Real>, run_gather_task<Real>,
                                          join_parts<Real>};

}  // namespace DEFORMKIT_ISA_NAMESPACE

template <>
const GatherKernels& gather_kernels<Isa::DEFORMKIT_ISA>(DType dtype) {
  using DEFORMKIT_ISA_NAMESPACE::kGatherKernels;
  return dtype == DType::kFloat64 ? kGatherKernels<double> : kGatherKernels<float>;
}

}  // namespace deformkit::cpu
