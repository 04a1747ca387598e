// A session's images: where they stand in its text, and what each pass is told about them.
//
// backend/anodize/tasks/vision.py writes the methods that this calls.
#pragma once

#include "model.h"

namespace anodize::text {

class Images {
 public:
  // Neither changes anything if it fails.
  Status show(const Model& model, std::span<const AnodizeImage> images);
  Status place(const Model& model, Tokens prompt);

  // What a cache knows the token at `position` by. An image's are negative, and tell its hash.
  int32_t key(size_t position, int32_t token) const {
    return position < keys_.size() && keys_[position] < 0 ? keys_[position] : token;
  }
  // The nearest position, at or before this one, where a pass may end.
  size_t boundary(const Model& model, size_t position) const;
  // The input `marks` of a pass. It encodes the views that the pass reads.
  Status mark(Model& model, AnodizeStream* stream, size_t position, size_t count,
              std::vector<float>& marks);

 private:
  struct Shown {
    AnodizeImage image;
    AnodizeImagePlan plan;
    uint64_t hash;
  };
  // A view's run of tokens.
  struct Place {
    size_t start, count;
    size_t image, view;
  };

  Status encode(Model& model, AnodizeStream* stream, const Place& place);
  Status resize(Model& model, AnodizeStream* stream, const Shown& shown);

  std::vector<Shown> shown_;
  std::vector<Place> places_;  // the last first
  std::vector<int32_t> keys_;

  // Passes come in order, so only the latest image and its latest view are kept.
  static constexpr size_t kNone = SIZE_MAX;
  size_t resized_image_ = kNone;
  size_t encoded_view_ = kNone;
  std::vector<uint8_t> canvas_, whole_;
  std::vector<float> features_;
};

}  // namespace anodize::text
