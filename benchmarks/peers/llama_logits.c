// llama-logits MODEL THREADS WINDOW
// Reads windows of int32 token ids from stdin. Writes every position's float32 logits to stdout.
#include <llama.h>
#include <stdio.h>
#include <stdlib.h>

static void log_errors(enum ggml_log_level level, const char *text, void *unused) {
  (void)unused;
  if (level == GGML_LOG_LEVEL_ERROR) fputs(text, stderr);
}

int main(int argc, char **argv) {
  if (argc != 4) return 2;
  const int threads = atoi(argv[2]), window = atoi(argv[3]);
  llama_log_set(log_errors, NULL);
  llama_backend_init();
  struct llama_model *model = llama_model_load_from_file(argv[1], llama_model_default_params());
  if (!model) return 1;
  const size_t vocab_size = llama_vocab_n_tokens(llama_model_get_vocab(model));

  struct llama_context_params params = llama_context_default_params();
  params.n_ctx = params.n_batch = window;
  params.n_threads = params.n_threads_batch = threads;
  struct llama_context *context = llama_init_from_model(model, params);
  if (!context) return 1;

  struct llama_batch batch = llama_batch_init(window, 0, 1);
  batch.n_tokens = window;
  for (int row = 0; row < window; row++) {
    batch.pos[row] = row;
    batch.n_seq_id[row] = 1;
    batch.seq_id[row][0] = 0;
    batch.logits[row] = 1;
  }
  while (fread(batch.token, sizeof *batch.token, window, stdin) == (size_t)window) {
    llama_memory_clear(llama_get_memory(context), true);
    if (llama_decode(context, batch)) return 1;
    for (int row = 0; row < window; row++)
      fwrite(llama_get_logits_ith(context, row), sizeof(float), vocab_size, stdout);
  }
  return fflush(stdout) || ferror(stdout);
}
