#include "images.h"

#include <xxhash.h>

#include <algorithm>
#include <cstring>

namespace anodize::text {
namespace {

constexpr size_t kChannels = 3;
constexpr size_t kLinesInACall = 128;  // as tasks/vision.py bounds the method `resample`

// The columns of a row of `marks` that follow its features, as llm/image_tokens.py reads them.
enum Mark : size_t { kIsImage, kAhead, kTime, kRow, kColumn };

size_t bytes_of(AnodizeSize size) {
  return kChannels * size.width * size.height;
}

size_t tiles_of(const AnodizeImagePlan& plan) {
  return plan.rows * plan.columns;
}

void copy_rows(const uint8_t* from, size_t from_step, uint8_t* to, size_t to_step, size_t length,
               size_t rows) {
  for (size_t row = 0; row < rows; ++row) {
    std::memcpy(to + row * to_step, from + row * from_step, length);
  }
}

// Gives each line `wanted` pixels, and makes it a column. A strip at a time, since ExecuTorch
// reserves the memory of the largest input that a method allows.
Status resample(Model& model, AnodizeStream* stream, const uint8_t* pixels, size_t lines,
                size_t length, size_t wanted, std::vector<uint8_t>& result) {
  std::vector<uint8_t> turned(wanted * lines * kChannels),
      strip(wanted * kLinesInACall * kChannels);
  for (size_t first = 0; first < lines; first += kLinesInACall) {
    const size_t count = std::min(kLinesInACall, lines - first), row = count * kChannels;
    PASS(model.call("resample", stream,
                    {{pixels + first * length * kChannels, {count, length, kChannels}},
                     {strip.data(), {wanted}}},
                    {strip.data(), wanted * row}));
    copy_rows(strip.data(), row, &turned[first * kChannels], lines * kChannels, row, wanted);
  }
  result = std::move(turned);
  return ANODIZE_OK;
}

// `result` may hold the pixels of `image`.
Status resized(Model& model, AnodizeStream* stream, AnodizeImage image, AnodizeSize size,
               std::vector<uint8_t>& result) {
  const auto [width, height] = image.size;
  if (width == size.width && height == size.height) {
    result = std::vector<uint8_t>(image.pixels, image.pixels + bytes_of(size));
    return ANODIZE_OK;
  }
  PASS(resample(model, stream, image.pixels, height, width, size.width, result));
  return resample(model, stream, result.data(), size.width, height, size.height, result);
}

}  // namespace

Status Images::show(const Model& model, std::span<const AnodizeImage> images) {
  EXPECT(model.feature_width > 0 || images.empty(), BAD_ARGUMENT, "the model takes no images");
  std::vector<Shown> shown(images.size());
  for (size_t index = 0; index < images.size(); ++index) {
    auto& [image, plan, hash] = shown[index];
    image = images[index];
    EXPECT(image.pixels, BAD_ARGUMENT, "image %zu has no pixels", index + 1);
    PASS(model.image_rule.plan(image.size, plan));
    hash = XXH3_64bits(image.pixels, bytes_of(image.size)) ^
           XXH3_64bits(&image.size, sizeof image.size);
  }
  *this = {};
  shown_ = std::move(shown);
  return ANODIZE_OK;
}

// From the end, since the first images may have been forgotten.
Status Images::place(const Model& model, Tokens prompt) {
  if (shown_.empty()) {
    return ANODIZE_OK;
  }
  const int32_t token = model.image_rule.token;
  EXPECT(prompt.back() != token, BAD_ARGUMENT, "the prompt ends within an image");
  std::vector<Place> places;
  std::vector<int32_t> keys(prompt.size());
  size_t image = shown_.size(), view = 0;
  for (size_t end = prompt.size(); end > 0;) {
    if (prompt[end - 1] != token) {
      --end;
      continue;
    }
    EXPECT(view > 0 || image > 0, BAD_ARGUMENT, "the prompt has more image tokens than its images");
    image -= view == 0;
    const auto& [_, plan, hash] = shown_[image];
    view = (view == 0 ? tiles_of(plan) + (plan.whole_tokens > 0) : view) - 1;
    const size_t count = view < tiles_of(plan) ? plan.tile_tokens : plan.whole_tokens;
    for (size_t left = count; left-- > 0;) {
      EXPECT(end > 0 && prompt[--end] == token, BAD_ARGUMENT,
             "a view of image %zu needs a run of %zu image tokens", image + 1, count);
      keys[end] = static_cast<int32_t>(hash >> left % 2 * 32) | INT32_MIN;
    }
    places.push_back({end, count, image, view});
  }
  EXPECT(view == 0, BAD_ARGUMENT, "the prompt lacks some views of image %zu", image + 1);
  places_ = std::move(places);
  keys_ = std::move(keys);
  return ANODIZE_OK;
}

size_t Images::boundary(const Model& model, size_t position) const {
  for (const Place& place : places_) {
    if (model.image_rule.is_block && position - place.start < place.count) {
      return place.start;
    }
  }
  return position;
}

Status Images::mark(Model& model, AnodizeStream* stream, size_t position, size_t count,
                    std::vector<float>& marks) {
  const ImageRule& rule = model.image_rule;
  const size_t end = position + count, width = model.feature_width;
  const auto is_read = [&](const Place& at) {
    return at.start < end && at.start + at.count > position;
  };
  // One row serves all the tokens of a pass that has only text.
  const size_t rows = std::ranges::any_of(places_, is_read) ? count : 1;
  marks.assign(width > 0 ? rows * model.mark_width() : 0, 0);
  for (size_t index = places_.size(); index-- > 0 && places_[index].start < end;) {
    const Place& place = places_[index];
    if (is_read(place)) {
      PASS(encode(model, stream, place));
    }
    // On a grid of positions, a view takes as many as its longer side has cells.
    const size_t columns = rule.has_grid_positions && rule.cell > 0
                               ? std::max(shown_[place.image].plan.cropped.width / rule.cell, 1)
                               : 0;
    for (size_t row = std::max(place.start, position) - position; row < rows; ++row) {
      float* features = &marks[row * model.mark_width()];
      float* mark = features + width;
      const size_t at = std::min(position + row - place.start, place.count);
      const bool is_inside = at < place.count;
      if (is_inside) {
        std::copy_n(&features_[at * width], width, features);
        mark[kIsImage] = 1;
        mark[kAhead] = place.count - 1 - at;
      }
      if (columns > 0) {
        const size_t after = std::max(columns, place.count / columns);
        const auto passed = static_cast<float>(at);
        mark[kTime] += (is_inside ? 0 : after) - passed;
        mark[kRow] += (is_inside ? at / columns : after) - passed;
        mark[kColumn] += (is_inside ? at % columns : after) - passed;
      }
    }
  }
  return ANODIZE_OK;
}

Status Images::resize(Model& model, AnodizeStream* stream, const Shown& shown) {
  const AnodizeImagePlan& plan = shown.plan;
  AnodizeImage first = shown.image;
  if (model.image_rule.longest_side > 0) {
    PASS(resized(model, stream, first, plan.first, whole_));
    first = {whole_.data(), plan.first};
  }
  if (tiles_of(plan) > 0 || plan.is_whole_from_canvas) {
    PASS(resized(model, stream, first, plan.canvas, canvas_));
  }
  const AnodizeImage canvas{canvas_.data(), plan.canvas};
  return resized(model, stream, plan.is_whole_from_canvas ? canvas : first, plan.whole, whole_);
}

Status Images::encode(Model& model, AnodizeStream* stream, const Place& place) {
  const Shown& shown = shown_[place.image];
  if (resized_image_ != place.image) {
    resized_image_ = encoded_view_ = kNone;
    PASS(resize(model, stream, shown));
    resized_image_ = place.image;
  }
  if (encoded_view_ == place.view) {
    return ANODIZE_OK;
  }
  encoded_view_ = kNone;
  const AnodizeImagePlan& plan = shown.plan;
  const ImageRule& rule = model.image_rule;
  const bool is_tile = place.view < tiles_of(plan);
  const AnodizeSize size = is_tile ? AnodizeSize{rule.tile, rule.tile} : plan.cropped;
  const size_t step = (is_tile ? plan.canvas : plan.whole).width * kChannels;
  const size_t left =
      is_tile ? place.view % plan.columns * rule.tile : (plan.whole.width - size.width) / 2;
  const size_t top =
      is_tile ? place.view / plan.columns * rule.tile : (plan.whole.height - size.height) / 2;
  std::vector<uint8_t> pixels(bytes_of(size));
  copy_rows(&(is_tile ? canvas_ : whole_)[top * step + left * kChannels], step, pixels.data(),
            size.width * kChannels, size.width * kChannels, size.height);

  const size_t parts = rule.cell > 0 ? place.count : 1;
  const int64_t width = size.width;
  features_.assign(place.count * model.feature_width, 0);
  PASS(model.call("see", stream, {{pixels.data(), {parts, pixels.size() / parts}}, {&width, {1}}},
                  features_));
  encoded_view_ = place.view;
  return ANODIZE_OK;
}

}  // namespace anodize::text
