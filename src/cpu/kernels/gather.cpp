// The kernels of aggregation and attention for one instruction set.
#include "cpu/kernels/gather_channels.h"
#include "cpu/kernels/gather_records.h"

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
    clear(scratch_, plan_.worker_regions.channels);
  }

  void forward() {
    const Pixels value = value_pixels();
    for_each_tile([&](const Records& queries) {
      locate_in(value, queries);
      for_channel_blocks<Real>(tile_.channels, [&](auto block, int64_t channel) {
        block.blend(tile_, value.first, channel);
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
        locate_in(value, queries);
        clear(tile_.dots, 4 * tile_.stride);
        for_channel_blocks<Real>(tile_.channels, [&](auto block, int64_t channel) {
          block.dot(tile_, value.first, channel);
        });
      }
      if (wanted.value) {
        // Corners that were located in one plane serve any other.
        const Pixels target = plane_pixels(sums);
        if (!wanted.dots() || !plan_.stages_value) locate_in(target, queries);
        for_channel_blocks<Real>(tile_.channels, [&](auto block, int64_t channel) {
          block.scatter(tile_, target.first, channel);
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
  Records all_pixels() const { return {own_.image, own_.group, {0, plan_.shape.pixels}}; }

  Real* cleared_plane(Real* pixels, bool whole) const {
    clear(pixels - kSpareRows * tile_.channels,
          (kSpareRows + (whole ? plan_.shape.pixels : 0)) * tile_.channels);
    return pixels;
  }

  Pixels plane_pixels(Real* pixels) const {
    return {reinterpret_cast<std::uintptr_t>(pixels), tile_.channels * int64_t{sizeof(Real)},
            reinterpret_cast<std::uintptr_t>(pixels - kSpareRows * tile_.channels)};
  }

  Pixels value_pixels() const {
    const GatherTensor& value = tensors_.value;
    Real* plane = region<Real>(scratch_, plan_.worker_regions.plane) + kSpareRows * tile_.channels;
    const Pixels staged = plane_pixels(cleared_plane(plane, false));
    if (plan_.stages_value) {
      read_records(value, all_pixels(), plane);
      return staged;
    }
    const Real* first = region<Real>(value.data, 0) + value.record(own_.image, 0, own_.group);
    return {reinterpret_cast<std::uintptr_t>(first), value.column_stride * int64_t{sizeof(Real)},
            staged.spare_rows};
  }

  template <class Use>
  DEFORMKIT_INLINE void for_each_tile(Use&& use) {
    for (int64_t query = own_.items.begin; query < own_.items.end; query += plan_.tile_queries) {
      tile_.queries = smaller(plan_.tile_queries, own_.items.end - query);
      const Records queries{own_.image, own_.group, {query, query + tile_.queries}};
      read_records(tensors_.coordinates, queries, tile_.coordinates);
      read_records(tensors_.weights, queries, tile_.weights);
      use(queries);
    }
  }

  void locate_in(const Pixels& pixels, const Records& queries) const {
    with_gather_index<Real>(plan_, [&](auto index) {
      locate_samples<decltype(index)>(job_, tile_, queries.items.begin, pixels);
    });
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
