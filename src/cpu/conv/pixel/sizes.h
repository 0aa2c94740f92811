// What the pixel route's plan and its kernels agree on.
#pragma once

namespace deformkit::cpu {

// The most channels in an offset group.
inline constexpr int kWidestPixelBlock = 4;

}  // namespace deformkit::cpu
