#include "cpu/gather/plan.h"

#include <algorithm>
#include <cmath>

#include "cpu/runtime/scheduler.h"

namespace deformkit::cpu {
namespace {

// With about 110 bytes of tables a sample, this stays within a small L1.
constexpr int64_t kTileSamples = 224;
constexpr int64_t kTileChannels = 2048;

// A copy costs about as much as one sample per pixel. It pays once pixels are read often, because
// in place a group's pixels lie a power of two apart, and fill only a few of the cache's sets.
constexpr double kSamplesPerStagedPixel = 2;

int64_t real_bytes(const GatherShape& shape) { return shape.dtype == DType::kFloat64 ? 8 : 4; }

double samples_per_pixel(const GatherShape& shape) {
  return static_cast<double>(shape.queries()) * shape.points() / shape.pixels;
}

// This only decides how many threads to wake, so its order of magnitude is enough.
double estimated_cycles(const GatherPlan& plan) {
  const GatherShape& shape = plan.shape;
  const double vectors = ceil_div(shape.channels * real_bytes(shape), vector_bytes(plan.isa));
  const double per_pixel = samples_per_pixel(shape) * (8 + 3 * vectors);
  return static_cast<double>(shape.batch * shape.groups * shape.pixels) *
         (plan.is_backward ? 3 * per_pixel + 4 * vectors : per_pixel);
}

// The fewest parts, up to `most`, that keep the workers busy for four fifths of the time.
int64_t balancing_parts(int64_t units, int64_t workers, int64_t most) {
  int64_t parts = 1;
  while (parts < most && 5 * units * parts < 4 * round_up(units * parts, workers)) ++parts;
  return parts;
}

// Shares the work out so that the planes stay within three images and 2 MiB a thread.
void plan_tasks(GatherPlan& plan, const GatherTensor& value, const Machine& machine) {
  const GatherShape& shape = plan.shape;
  const bool sums = plan.wanted.value;
  const bool reads = !plan.is_backward || plan.wanted.dots();
  const bool in_place = value.dense && value.columns == shape.pixels &&
                        element_size(shape.dtype) == real_bytes(shape);
  const int64_t units = larger(shape.batch, 1) * shape.groups;
  const int64_t planes = 3 * shape.groups + 2 * kMiB * machine.threads / plan.plane_bytes;
  if (reads && !in_place) {
    plan.staging = 4 * samples_per_pixel(shape) < 1 ? Staging::kCorners : Staging::kPlane;
  }
  const int64_t must_stage = plan.staging == Staging::kPlane ? 1 : 0;

  int64_t workers = useful_workers(machine, estimated_cycles(plan));
  int64_t most_parts = larger(ceil_div(shape.queries(), plan.tile_queries), 1);
  if (const int64_t per_worker = must_stage + (sums ? 1 : 0); per_worker > 0) {
    workers = smaller(workers, planes / per_worker);
    // Every part goes over a whole plane, which its samples must outweigh.
    most_parts = static_cast<int64_t>(std::clamp<double>(samples_per_pixel(shape), 1, most_parts));
  }
  if (sums) most_parts = smaller(most_parts, (planes - must_stage * workers) / units);
  plan.query_parts = balancing_parts(units, workers, most_parts);
  plan.workers = static_cast<int>(smaller(workers, units * plan.query_parts));

  const int64_t sum_planes = plan.query_parts > 1 ? units * plan.query_parts : plan.workers;
  const bool scattered = value.column_stride != shape.channels;
  const bool pays = samples_per_pixel(shape) >= kSamplesPerStagedPixel * plan.query_parts;
  const bool fits = plan.workers + (sums ? sum_planes : 0) <= planes;
  if (reads && in_place && scattered && pays && fits) plan.staging = Staging::kPlane;
}

int64_t staged_pixels(const GatherPlan& plan) {
  if (plan.staging == Staging::kCorners) return 4 * plan.tile_queries * plan.shape.points();
  return plan.staging == Staging::kPlane ? plan.shape.pixels : 0;
}

const char* staging_name(Staging staging) {
  if (staging == Staging::kCorners) return "corners-staged";
  return staging == Staging::kPlane ? "staged" : "in-place";
}

bool fits_32_bits(const GatherPlan& plan, const GatherTensor& value) {
  const GatherShape& shape = plan.shape;
  const double stride =
      plan.staging == Staging::kNone ? std::abs(static_cast<double>(value.column_stride)) : 0;
  const double bytes =
      std::max<double>(stride, shape.channels) * (shape.pixels + kSpareRows) * real_bytes(shape);
  // A base is at most the padded size from the query, plus the scaled kernel's reach.
  const double padded = larger(shape.axes[0].padded_input(), shape.axes[1].padded_input());
  return real_bytes(shape) == 4 && bytes < 0x1p30 &&
         padded * (2 + std::abs(shape.offset_scale)) < 0x1p29;
}

void lay_out(GatherPlan& plan) {
  const GatherShape& shape = plan.shape;
  const int64_t real = real_bytes(shape);
  const int64_t samples = plan.tile_samples;
  WorkspaceLayout worker;
  plan.worker_regions = {
      .origins = worker.add({2, samples + kSampleGranule, sizeof(int64_t)}).start,
      .cells = worker.add({2, samples, sizeof(int64_t)}).start,
      .corners = worker.add({4, samples, sizeof(int64_t)}).start,
      .reals = worker.add({kTileRealRows, samples, real}).start,
      .channels = worker.add({plan.tile_queries, shape.channels, real}).start,
      .plane = worker.add({kSpareRows + staged_pixels(plan), shape.channels, real}).start};
  plan.worker_bytes = worker.bytes();

  const int64_t sum_planes = plan.query_parts > 1 ? plan.tasks() : plan.workers;
  WorkspaceLayout layout;
  plan.regions = {.scheduler = layout.add({plan.workers, Scheduler::kBytesPerWorker}).start,
                  .anchors = layout.add({shape.points(), sizeof(Anchor)}).start,
                  .anchor_indices = layout.add({kAnchorIndexRows, samples, sizeof(int64_t)}).start,
                  .anchor_reals = layout.add({kAnchorRealRows, samples, real}).start,
                  .sums = layout.add({plan.wanted.value ? sum_planes : 0, plan.plane_bytes}).start,
                  .workers = layout.add({plan.workers, plan.worker_bytes}).start};
  check_workspace_size(shape.name(), layout.bytes());
  plan.workspace_bytes = shape.batch > 0 ? layout.workspace_bytes() : 0;
}

}  // namespace

GatherPlan plan_gather(const GatherShape& shape, const GatherTensor& value,
                       const std::optional<GatherWanted>& wanted, const Machine& machine) {
  GatherPlan plan{.shape = shape,
                  .isa = machine.isa,
                  .is_backward = wanted.has_value(),
                  .wanted = wanted.value_or(GatherWanted())};
  const int64_t queries = larger(shape.queries(), 1);
  const int64_t most =
      smaller(ceil_div(kTileSamples, shape.points()), ceil_div(kTileChannels, shape.channels));
  plan.tile_queries = ceil_div(queries, ceil_div(queries, most));
  plan.tile_samples = round_up(plan.tile_queries * shape.points(), kSampleGranule);
  plan.plane_bytes =
      round_up((kSpareRows + shape.pixels) * shape.channels * real_bytes(shape), kCacheLine);
  plan_tasks(plan, value, machine);
  plan.narrow_index = fits_32_bits(plan, value);
  lay_out(plan);
  return plan;
}

std::string describe(const GatherPlan& plan) {
  return concat("isa=", isa_name(plan.isa), " workers=", plan.workers, " tasks=", plan.tasks(),
                " query_parts=", plan.query_parts, " tile_queries=", plan.tile_queries,
                " value=", staging_name(plan.staging), " index=", plan.narrow_index ? 32 : 64,
                " workspace=", plan.workspace_bytes);
}

}  // namespace deformkit::cpu
