// Images in the prompts of a vision-language model. docs/tasks.md is the manual.
//
// A prompt holds the model's image token once for each token of an image, as in transformers.
#pragma once

#include "text.h"

#ifdef __cplusplus
extern "C" {
#endif

enum { ANODIZE_IMAGE_LONGEST_SIDE = 16384 };

typedef struct {
  int32_t width;
  int32_t height;
} AnodizeSize;

typedef struct {
  const uint8_t* pixels;  // red, green and blue, in rows from the top with no gaps
  AnodizeSize size;
} AnodizeImage;

// The model sees an image as views: tiles in reading order, if any, and then the whole, if at all.
typedef struct {
  int32_t rows;  // of tiles
  int32_t columns;
  int32_t tile_tokens;   // of each tile
  int32_t whole_tokens;  // 0 if there is no such view
  // The image is resized to `first`, and from there to `canvas`, which the tiles cover. The whole
  // is one of those two, resized to `whole` and cut to its middle, `cropped`.
  AnodizeSize first, canvas, whole, cropped;
  bool is_whole_from_canvas;
} AnodizeImagePlan;

// `rule` is what anodize_model_bytes gives for "get_image_rule", a method that only a file with an
// image encoder has.
ANODIZE_TEXT_EXPORT AnodizeStatus anodize_image_plan(const uint8_t* rule, size_t rule_size,
                                                     AnodizeSize size, AnodizeImagePlan* plan);

// Sets the images of later prompts, in order, and gives up any reply. A prompt may lack the first
// few of them, as it does once old turns are forgotten. It must not end within an image.
//
// The pixels must last, unchanged, until this is next called or the session is closed. An image is
// encoded only when a pass needs it, so one that the cache already holds costs only its hash.
ANODIZE_TEXT_EXPORT AnodizeStatus anodize_session_show(AnodizeSession* session,
                                                       const AnodizeImage* images, size_t count);

#ifdef __cplusplus
}
#endif
