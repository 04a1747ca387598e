// How a model takes images: the kind of its image processor, and that processor's settings.
#pragma once

#include <anodize/images.h>

#include <span>

#include "status.h"

namespace anodize::text {

// backend/anodize/tasks/image_rule.py writes this, and describes each field.
struct ImageRule {
  enum class Fit : int32_t { Fixed, ShortSide, AreaBetween, AreaFilled };
  enum class Tiling : int32_t { None, Covering, NearestShape };

  int32_t token, is_block, has_grid_positions;
  int32_t cell, view_tokens;
  int32_t longest_side;
  Fit fit;
  AnodizeSize size, crop;
  int32_t least_area, most_area, fewest_cells;
  Tiling tiling;
  int32_t tile, fewest_tiles, most_tiles, tiled_above, has_whole;

  Status read(std::span<const uint8_t> bytes);
  Status plan(AnodizeSize image, AnodizeImagePlan& plan) const;
};

}  // namespace anodize::text
