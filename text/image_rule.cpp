// Sizes are worked out in doubles, step by step as transformers does, so that they round alike.
#include "image_rule.h"

#include <algorithm>
#include <cmath>
#include <cstring>

namespace anodize::text {
namespace {

constexpr int32_t kLongest = ANODIZE_IMAGE_LONGEST_SIDE;
constexpr int32_t kMostTiles = 1024;

struct Extent {
  double width, height;

  Extent(double width, double height) : width(width), height(height) {}
  Extent(AnodizeSize size) : Extent(size.width, size.height) {}

  double area() const { return width * height; }
  bool is_wide() const { return width >= height; }
  template <typename Function>
  Extent each(Function function) const {
    return {function(width), function(height)};
  }
  // With the same shape, cut to whole pixels.
  Extent with_longest(double side) const {
    const double ratio = width / height;
    return is_wide() ? Extent(side, std::floor(side / ratio))
                     : Extent(std::floor(side * ratio), side);
  }
};

bool is_valid(Extent size) {
  return 1 <= std::min(size.width, size.height) && std::max(size.width, size.height) <= kLongest;
}

// The shorter side becomes even.
Extent first_size(Extent image, double longest) {
  Extent size = image.with_longest(longest);
  double& shorter = image.is_wide() ? size.height : size.width;
  shorter = std::max(2 * std::ceil(shorter / 2), 1.0);
  return size;
}

Extent in_cells(Extent image, double cell, double fewest) {
  return image.each([=](double side) { return std::max(std::rint(side / cell), fewest) * cell; });
}

Extent area_between(const ImageRule& rule, Extent image) {
  const double cell = rule.cell;
  const Extent nearest = in_cells(image, cell, rule.fewest_cells);
  if (nearest.area() > rule.most_area) {
    const double by = std::sqrt(image.area() / rule.most_area);
    return image.each([=](double x) { return std::max(std::floor(x / by / cell), 1.0) * cell; });
  }
  if (nearest.area() < rule.least_area) {
    const double by = std::sqrt(rule.least_area / image.area());
    return image.each([=](double side) { return std::ceil(side * by / cell) * cell; });
  }
  return nearest;
}

Extent area_filled(const ImageRule& rule, Extent image) {
  const double cell = rule.cell, by = std::sqrt(rule.most_area / image.area());
  const Extent size = image.each([=](double side) { return std::floor(by * side / cell) * cell; });
  if (size.area() > 0) {
    return size;
  }
  const auto [shorter, longer] = std::minmax(image.width, image.height);
  const double length = std::min<double>(std::floor(longer / shorter), rule.view_tokens) * cell;
  return image.is_wide() ? Extent(length, cell) : Extent(cell, length);
}

Extent whole_size(const ImageRule& rule, Extent image) {
  switch (rule.fit) {
    case ImageRule::Fit::ShortSide: {
      const double shorter = std::min(image.width, image.height);
      return image.each([&](double side) { return std::floor(rule.size.width * side / shorter); });
    }
    case ImageRule::Fit::AreaBetween:
      return area_between(rule, image);
    case ImageRule::Fit::AreaFilled:
      return area_filled(rule, image);
    default:
      return rule.size;
  }
}

// Of two grids that are as near, the larger, unless the image would fill only half of it.
Extent nearest_grid(const ImageRule& rule, Extent image) {
  Extent best(1, 1);
  double least = INFINITY;
  for (int32_t count = rule.fewest_tiles; count <= rule.most_tiles; ++count) {
    for (int32_t columns = 1; columns <= count; ++columns) {
      const Extent grid(columns, count / columns);
      const double gap = std::abs(image.width / image.height - grid.width / grid.height);
      const bool fills = image.area() > 0.5 * rule.tile * rule.tile * count;
      if (count % columns == 0 && (gap < least || (gap == least && fills))) {
        best = grid;
        least = gap;
      }
    }
  }
  return best;
}

// Columns and rows.
Extent grid_of(const ImageRule& rule, Extent image) {
  const auto tiles = [&](double side) { return std::max(std::ceil(side / rule.tile), 1.0); };
  if (rule.tiling == ImageRule::Tiling::Covering) {
    return image.with_longest(tiles(std::max(image.width, image.height)) * rule.tile).each(tiles);
  }
  const bool is_large = rule.cell == 0 || in_cells(image, rule.cell, 0.5).area() > rule.tiled_above;
  return rule.tiling == ImageRule::Tiling::NearestShape && is_large ? nearest_grid(rule, image)
                                                                    : Extent(1, 1);
}

AnodizeSize in_pixels(Extent size) {
  return {static_cast<int32_t>(size.width), static_cast<int32_t>(size.height)};
}

}  // namespace

Status ImageRule::read(std::span<const uint8_t> bytes) {
  *this = {};
  if (bytes.size() == sizeof *this) {
    std::memcpy(this, bytes.data(), sizeof *this);
  }
  EXPECT(0 < view_tokens && view_tokens < INT32_MAX / kMostTiles && 0 <= cell &&
             0 <= fewest_tiles && most_tiles < kMostTiles,
         BAD_FILE, "the model's rule for images is damaged");
  return ANODIZE_OK;
}

Status ImageRule::plan(AnodizeSize image, AnodizeImagePlan& plan) const {
  EXPECT(is_valid(image), BAD_ARGUMENT, "the image is %d by %d pixels, and a side can have 1 to %d",
         image.width, image.height, kLongest);
  const Extent first = longest_side > 0 ? first_size(image, longest_side) : image;
  const Extent grid = grid_of(*this, first);
  const bool is_covered = tiling == Tiling::Covering, is_tiled = grid.area() > 1;
  const Extent canvas = is_covered || is_tiled ? grid.each([&](double n) { return n * tile; })  //
                                               : first;
  const Extent whole = whole_size(*this, first);
  const Extent cropped = crop.width > 0 ? crop : whole;
  const auto tokens = [&](Extent view) {
    return cell > 0 ? view.area() / cell / cell : view_tokens;
  };
  const Extent one_tile = is_tiled ? Extent(tile, tile) : cropped;
  const auto fits = [&](Extent view) { return 1 <= tokens(view) && tokens(view) <= view_tokens; };
  EXPECT(is_valid(first) && is_valid(canvas) && is_valid(whole) && is_valid(cropped) &&
             cropped.width <= whole.width && cropped.height <= whole.height && fits(cropped) &&
             fits(one_tile) && grid.area() < kMostTiles,
         BAD_ARGUMENT, "an image of %d by %d pixels is too long and thin for this model",
         image.width, image.height);
  plan = {static_cast<int32_t>(is_tiled ? grid.height : 0),
          static_cast<int32_t>(is_tiled ? grid.width : 0),
          static_cast<int32_t>(is_tiled ? tokens(one_tile) : 0),
          static_cast<int32_t>(is_tiled && !has_whole ? 0 : tokens(cropped)),
          in_pixels(first),
          in_pixels(canvas),
          in_pixels(whole),
          in_pixels(cropped),
          is_covered};
  return ANODIZE_OK;
}

}  // namespace anodize::text

AnodizeStatus anodize_image_plan(const uint8_t* bytes, size_t rule_size, AnodizeSize size,
                                 AnodizeImagePlan* plan) {
  EXPECT_GIVEN(bytes && plan);
  anodize::text::ImageRule rule;
  PASS(rule.read({bytes, rule_size}));
  return rule.plan(size, *plan);
}
