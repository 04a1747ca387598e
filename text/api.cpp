// The functions of anodize/text.h, `show`, and the opening of any task's model.
#include "saved_session.h"
#include "session.h"

using namespace anodize::text;

struct AnodizeSession {
  Session session;
};

static Status open_model(AnodizeTask task, const char* pte, const char* ptd, int32_t context,
                         AnodizeModel** model) {
  *model = nullptr;
  auto opened = std::make_unique<AnodizeModel>();
  PASS(opened->model->open(pte, ptd, context, task));
  *model = opened.release();
  return ANODIZE_OK;
}

AnodizeStatus anodize_model_open(const char* pte, const char* ptd, int32_t context,
                                 AnodizeModel** model) {
  EXPECT_GIVEN(pte && model);
  return open_model(ANODIZE_TASK_LANGUAGE, pte, ptd, context, model);
}

AnodizeStatus anodize_task_open(AnodizeTask task, const char* pte, const char* ptd,
                                AnodizeModel** model) {
  EXPECT_GIVEN(pte && model);
  return open_model(task, pte, ptd, 0, model);
}

void anodize_model_close(AnodizeModel* model) {
  delete model;
}

AnodizeModelInfo anodize_model_info(const AnodizeModel* handle) {
  const Model& model = *handle->model;
  return {static_cast<int32_t>(model.context),
          static_cast<int32_t>(model.chunk),
          static_cast<int32_t>(model.vocabulary),
          static_cast<int32_t>(model.end_tokens.size()),
          model.end_tokens.data(),
          model.samples_on_gpu(),
          static_cast<int32_t>(model.max_context)};
}

AnodizeStatus anodize_model_bytes(AnodizeModel* model, const char* method, const uint8_t** data,
                                  size_t* size) {
  EXPECT_GIVEN(model && method && data && size);
  std::span<const uint8_t> bytes;
  PASS(model->model->bytes(method, bytes));
  *data = bytes.data();
  *size = bytes.size();
  return ANODIZE_OK;
}

AnodizeStatus anodize_session_open(AnodizeModel* model, AnodizeSession** session) {
  EXPECT_GIVEN(model && session);
  *session = nullptr;
  PASS(model->model->expect_task(ANODIZE_TASK_LANGUAGE));
  std::unique_ptr<AnodizeSession> opened(new AnodizeSession{Session(model->model)});
  PASS(opened->session.cache.open());
  *session = opened.release();
  return ANODIZE_OK;
}

void anodize_session_close(AnodizeSession* session) {
  delete session;
}

AnodizeRequest anodize_default_request(const AnodizeModel* model) {
  AnodizeRequest request = {};
  request.top_p = 1;
  request.repetition_penalty = 1;
  request.max_tokens = -1;
  request.lookup = true;
  request.stop_tokens = model->model->end_tokens.data();
  request.stop_token_count = model->model->end_tokens.size();
  return request;
}

AnodizeStatus anodize_session_start(AnodizeSession* session, const int32_t* prompt, size_t count,
                                    const AnodizeRequest* request) {
  EXPECT_GIVEN(session && (prompt || count == 0) && request);
  return session->session.start({prompt, count}, *request);
}

AnodizeStatus anodize_session_next(AnodizeSession* session, const uint32_t* allowed,
                                   int32_t* token) {
  EXPECT_GIVEN(session && token);
  return session->session.next(allowed, *token);
}

AnodizeStatus anodize_session_logits(AnodizeSession* session, const int32_t* tokens, size_t count,
                                     float* logits) {
  EXPECT_GIVEN(session && (tokens || count == 0) && logits);
  return session->session.logits({tokens, count}, logits);
}

AnodizeStatus anodize_session_show(AnodizeSession* handle, const AnodizeImage* images,
                                   size_t count) {
  EXPECT_GIVEN(handle && (images || count == 0));
  Session& session = handle->session;
  PASS(session.cache.images.show(session.cache.model(), {images, count}));
  session.give_up_reply();
  return ANODIZE_OK;
}

void anodize_session_cancel(AnodizeSession* session) {
  session->session.is_cancelled = true;
}

AnodizeStatistics anodize_session_statistics(const AnodizeSession* session) {
  return session->session.statistics;
}

AnodizeStatus anodize_session_save(AnodizeSession* session, const char* path, const uint8_t* note,
                                   size_t size) {
  EXPECT_GIVEN(session && path && (note || size == 0));
  return SavedSession::save(session->session.cache, path, {note, size});
}

AnodizeStatus anodize_session_restore(AnodizeSession* handle, const char* path,
                                      const uint8_t** note, size_t* size) {
  EXPECT_GIVEN(handle && path && note && size);
  Session& session = handle->session;
  PASS(SavedSession::restore(session.cache, path, session.note));
  session.give_up_reply();
  *note = session.note.data();
  *size = session.note.size();
  return ANODIZE_OK;
}
