// The node that python/deformkit_onnx/_attention_node.py defines.
#include <algorithm>
#include <bit>
#include <limits>
#include <stdexcept>

#include "host.h"

namespace deformkit::ort {
namespace {

// A job converts some 100 kB, which outweighs handing it to a thread.
constexpr std::int64_t kRowsPerJob = 1024;
// A sample at this location reads no pixel.
constexpr float kOutside = -2;

[[noreturn]] void refuse(const std::string& message) {
  throw std::invalid_argument("DeformAttention: " + message);
}

float widened(float number) { return number; }

/// From float16. The product moves the exponent, and makes subnormal numbers normal.
float widened(std::uint16_t bits) {
  const std::uint32_t magnitude = (bits & 0x7fffU) << 13U;
  const bool is_finite = (bits & 0x7c00U) != 0x7c00U;
  const float size = is_finite ? std::bit_cast<float>(magnitude) * 0x1p112F
                               : std::bit_cast<float>(magnitude | 0x7f800000U);
  return (bits & 0x8000U) != 0 ? -size : size;
}

/// The kernels take locations from 0 to 1, and the same number of points for every level.
class Attention final : public Kernel {
 public:
  explicit Attention(const Node& node) : points_(node.integers("points")) {
    for (const std::int64_t count : points_) {
      if (count < 1 || count > std::numeric_limits<std::int32_t>::max()) {
        refuse("points must be positive, but is " + to_text(points_));
      }
      all_points_ += count;
      most_points_ = std::max(most_points_, count);
    }
    if (points_.empty()) refuse("points must have a count for each level, but is missing");
  }

  void compute(const Run& run) override {
    const Tensor value = run.input(0);
    const Tensor level_sizes = run.input(1);
    const Tensor grid = run.input(2);
    Tensor weights = run.input(3);
    check_shapes(level_sizes, grid, weights);
    const Integers& sizes = grid.sizes;
    const std::int64_t rows = sizes[0] * sizes[1] * sizes[2];
    const std::size_t bytes = static_cast<std::size_t>(rows * padded_points()) * sizeof(float);
    const bool is_padded = padded_points() != all_points_;
    const Scratch places = run.scratch(2 * bytes);
    const Scratch scales = is_padded ? run.scratch(bytes) : nullptr;
    run.parallel_for((rows + kRowsPerJob - 1) / kRowsPerJob, [&](std::size_t job) {
      const std::int64_t first = static_cast<std::int64_t>(job) * kRowsPerJob;
      const Rows part{first, std::min(first + kRowsPerJob, rows)};
      spread(grid, part, 2, kOutside, places.get(), [](float x) { return 0.5F * x + 0.5F; });
      if (is_padded) spread(weights, part, 1, 0, scales.get(), [](float x) { return x; });
    });

    if (is_padded) weights = {scales.get(), ElementType::kFloat, {}};
    weights.sizes = {sizes[0], sizes[1], sizes[2], levels(), most_points_};
    Tensor locations{places.get(), ElementType::kFloat, weights.sizes};
    locations.sizes.push_back(2);
    const deformkit_tensor described[] = {value.described(), locations.described(),
                                          weights.described()};
    const deformkit_tensors inputs{{&described[0], &described[1], &described[2]}};
    deformkit_attention_options options = DEFORMKIT_ATTENTION_DEFAULTS;
    options.spatial_shapes = static_cast<const std::int64_t*>(level_sizes.data);
    options.levels = static_cast<std::int32_t>(levels());
    deformkit_plan* plan = nullptr;
    check(deformkit_plan_attention(&inputs, &options, nullptr, nullptr, &plan));
    run.forward(Plan(plan, deformkit_plan_destroy), inputs, value.type);
  }

 private:
  /// A row is one head of one query.
  struct Rows {
    std::int64_t first;
    std::int64_t end;
  };

  std::int64_t levels() const { return static_cast<std::int64_t>(points_.size()); }
  std::int64_t padded_points() const { return levels() * most_points_; }

  void check_shapes(const Tensor& level_sizes, const Tensor& grid, const Tensor& weights) const {
    const Integers& sizes = grid.sizes;
    if (level_sizes.sizes != Integers{levels(), 2}) {
      refuse("level_sizes must have the shape " + to_text({levels(), 2}) + " for the points " +
             to_text(points_) + ", but has " + to_text(level_sizes.sizes));
    }
    if (sizes.size() != 5 || sizes[3] != all_points_ || sizes[4] != 2) {
      refuse("grid must have the shape (batch, queries, heads, " + std::to_string(all_points_) +
             ", 2), but has " + to_text(sizes));
    }
    if (const Integers wanted(sizes.begin(), sizes.end() - 1); weights.sizes != wanted) {
      refuse("weights must have the shape " + to_text(wanted) + ", as the grid does, but has " +
             to_text(weights.sizes));
    }
  }

  /// Writes `width` converted numbers for each point, and `filler` for those that a level lacks.
  template <typename Convert>
  void spread(const Tensor& source, Rows rows, std::int64_t width, float filler, void* target,
              Convert convert) const {
    const auto spread_from = [&](const auto* from) {
      const auto each = [&](auto number) { return convert(widened(number)); };
      from += rows.first * all_points_ * width;
      float* to = static_cast<float*>(target) + rows.first * padded_points() * width;
      if (padded_points() == all_points_) {
        std::transform(from, from + (rows.end - rows.first) * all_points_ * width, to, each);
        return;
      }
      for (std::int64_t row = rows.first; row < rows.end; ++row) {
        for (const std::int64_t count : points_) {
          to = std::transform(from, from + count * width, to, each);
          to = std::fill_n(to, (most_points_ - count) * width, filler);
          from += count * width;
        }
      }
    };
    if (source.type == ElementType::kFloat) {
      spread_from(static_cast<const float*>(source.data));
    } else {
      spread_from(static_cast<const std::uint16_t*>(source.data));
    }
  }

  Integers points_;
  std::int64_t all_points_ = 0;
  std::int64_t most_points_ = 0;
};

}  // namespace

std::unique_ptr<Kernel> make_attention(const Node& node) {
  return std::make_unique<Attention>(node);
}

}  // namespace deformkit::ort
