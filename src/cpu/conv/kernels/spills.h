// Samples whose corners lie in another task's band of grad_input, kept until the round is over.
#pragma once

#include "cpu/conv/kernels/bands.h"

namespace deformkit::cpu::DEFORMKIT_ISA_NAMESPACE {

template <class Real>
class Spills {
 public:
  Spills(const BackwardJob& job, int64_t part, int64_t band)
      : plan_(*job.plan),
        memory_(job.workspace + plan_.gradient_regions.spills +
                (part * plan_.bands + band) * plan_.spill_bytes) {}

  void reset() const { list() = {0, {plan_.staged.plane_positions, 0}}; }

  // The plan leaves room for every sample of a round. Its corners' weights lie `stride` apart.
  void add(const SpilledSample& sample, const Real* weights, int64_t stride,
           const Real* gradient) const {
    SpillList& head = list();
    std::byte* record = records() + head.bytes;
    std::memcpy(record, &sample, sizeof(sample));
    Real* values = region<Real>(record, sizeof(sample));
    const int corners = plan_.shape.corners();
    for (int corner = 0; corner < corners; ++corner) values[corner] = weights[corner * stride];
    std::memcpy(values + corners, gradient, sample.width * sizeof(Real));
    head.bytes += record_bytes(sample);
    head.positions = {smaller(head.positions.begin, sample.position),
                      larger(head.positions.end, sample.position + plan_.staged.reach + 1)};
  }

  // Adds to the corners that lie in `band`, in the order in which the samples were spilled.
  void apply(Real* planes, Range band) const {
    const SpillList head = list();
    if (head.positions.end <= band.begin || head.positions.begin >= band.end) return;
    const int corners = plan_.shape.corners();
    int64_t distances[1 << kMaxSpatialRank];
    with_rank(plan_.shape.rank, [&](auto rank) {
      for (int corner = 0; corner < (1 << rank()); ++corner) {
        distances[corner] = corner_distance<rank()>(plan_.staged, corner);
      }
    });
    SpilledSample sample{};
    for (int64_t done = 0; done < head.bytes; done += record_bytes(sample)) {
      std::memcpy(&sample, records() + done, sizeof(sample));
      const Real* weights = region<Real>(records() + done, sizeof(sample));
      const Real* gradient = weights + corners;
      with_width<kWidestBlock>(sample.width, [&](auto width) {
        constexpr int kStep = kLanesFor<Real, width()>;
        for (int corner = 0; corner < corners; ++corner) {
          const int64_t position = sample.position + distances[corner];
          if (position < band.begin || position >= band.end) continue;
          Real* target = plane_of(plan_, planes, sample.column) + position * width();
          const Real weight = weights[corner];
          for (int lane = 0; lane < width(); lane += kStep) {
            store(target + lane,
                  load<kStep>(target + lane) + weight * load<kStep>(gradient + lane));
          }
        }
      });
    }
  }

 private:
  SpillList& list() const { return *region<SpillList>(memory_, 0); }
  std::byte* records() const { return memory_ + kCacheLine; }

  int64_t record_bytes(const SpilledSample& sample) const {
    return int64_t{sizeof(sample)} + (plan_.shape.corners() + sample.width) * int64_t{sizeof(Real)};
  }

  const BackwardPlan& plan_;
  std::byte* memory_;
};

// Where one task adds the gradients of one block's samples.
template <class Real>
struct ScatterTarget {
  Real* plane;
  // It takes the samples whose first corner is at one of these positions, and `spills` the rest.
  Range first_corners;
  const Spills<Real>* spills;
  ChannelBlock block;

  DEFORMKIT_NOINLINE void spill(int64_t position, const Real* weights, int64_t stride,
                                const Real* gradient) const {
    spills->add({position, block.column, block.width}, weights, stride, gradient);
  }
};

}  // namespace deformkit::cpu::DEFORMKIT_ISA_NAMESPACE
