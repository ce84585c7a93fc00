// A model as a recorded list of ops, which one call runs from tokens to hidden states.
#pragma once

#include <unistd.h>

#include <deque>
#include <functional>
#include <map>
#include <memory>
#include <optional>
#include <vector>

#include "attention/bidirectional.h"
#include "attention/paged.h"
#include "experts.h"
#include "linear.h"
#include "lora.h"
#include "next_step.h"
#include "recurrent.h"
#include "sampler.h"

namespace headstart {

struct NormWeights {
  std::vector<float> gain, bias;  // `bias` may be empty
  float epsilon;
  bool centered;
};

using Updates = std::map<int, std::shared_ptr<LowRank>>;  // of one matrix, by the adapter's number

// Ops name their inputs and output by buffer number. An output is never one of the op's inputs.
class Plan {
 public:
  Plan(std::shared_ptr<Runtime> runtime, const std::vector<AttentionShape>& shapes, int pages,
       const std::vector<int>& groups = {});
  explicit Plan(std::shared_ptr<Runtime> runtime);  // for an encoder, which has no KV cache
  ~Plan();

  // Tables and packed matrices are read in place, and must outlive the plan.
  void add_embed(Tensor table, bool by_position, float multiplier, std::optional<int> residual,
                 int out);
  void add_cos_sin(std::vector<float> frequencies, float magnitude, int out);
  void add_linear(const Matrix& matrix, int x, const std::optional<NormWeights>& norm,
                  const Epilogue& epilogue, std::optional<int> residual, int out,
                  Updates updates = {});
  void add_experts(Experts experts, int x, const std::optional<NormWeights>& norm, int logits,
                   std::optional<int> residual, int out);
  // Each norm takes as many columns as it is wide, from the left. The rest pass unchanged.
  void add_norm(int x, const std::vector<NormWeights>& norms, std::optional<int> residual, int out);
  void add_attend(int layer, int qkv, std::optional<int> cos_sin, Scoring scoring,
                  bool outputs_only, int out);
  void add_attend_bidirectionally(int qkv, BidirectionalAttention attention, int out);
  void add_convolve(int x, Convolution convolution, int out);
  void add_delta_rule(int qkv, int gates, DeltaRule rule, int out);
  // x times `factor`, and times the columns of `by` from `first` on.
  void add_multiply(int x, float factor, std::optional<int> by, int first, int out);
  // Shows these buffers to `observe`, which must not keep them.
  void add_observer(std::vector<int> buffers,
                    std::function<void(const std::vector<Rows>&)> observe);
  void add_all_reduce(int x, std::function<void(const Rows&)> sum);
  void add_select_outputs(int x, int out);
  void set_head(const Matrix& matrix, int x, const std::optional<NormWeights>& norm,
                const Epilogue& epilogue);

  void step(const Batch& batch);
  // Runs the ops from `first` on, until `max_seconds` have passed, and at least one. Returns the
  // next op, with which to call it again for the same batch, or nothing at the end.
  std::optional<int> advance(const Batch& batch, int first, double max_seconds);
  const Rows& rows(int buffer) const { return buffers_.at(buffer).rows; }
  // Logits for some of the last step's output rows. `out.stride` must cover whole blocks.
  void head(int first_row, const Rows& out);
  // If the last step only decoded, the next begins in the background, with a token for each
  // sequence and this `kv_budget`. See next_step.h.
  void decode_ahead(Batch::Ints tokens, Batch::Ints kv_budget);
  // The same, with the tokens that it samples for the last step's output rows, and returns.
  std::vector<int32_t> sample_and_decode_ahead(std::span<const Draw> draws, Batch::Ints kv_budget);
  bool is_decoding_ahead() const { return runtime_->pool.has_background(); }
  // Needed before any page is read or written between steps.
  void drop_next_step();
  std::span<byte> pages() const { return attention_.value().memory(); }

  int vocabulary() const { return head_ ? head_->matrix.outputs() : 0; }
  // Seconds spent in each kind of op since the last call.
  std::map<std::string, double> take_profile();
  std::map<std::string, double> take_stages();

 private:
  struct Buffer {
    Scratch memory;
    Rows rows;
  };
  struct Op {
    std::string name;
    std::function<void(const Batch&)> run;
    std::span<const byte> next_weights = {};  // of the first matrix after it
    double seconds = 0;
  };
  struct Head {
    Matrix matrix;
    int x;
    Norm norm;
    Epilogue epilogue;
    double seconds = 0;
  };

  // Makes the ops since the previous matrix, that one included, prefetch this one.
  void expect(const Matrix&);
  void add(std::string name, std::function<void(const Batch&)> run);
  void check(const Batch& batch) const;
  size_t run_ops(const Batch& batch, size_t first, double max_seconds);
  void begin_next_step(Batch::Ints tokens, Batch::Ints kv_budget);
  void run_head(int first_row, const Rows& out);
  const Rows& resize(int buffer, int count, int width);
  void note_adapters(const Batch& batch);
  States states_of(const Batch& batch, size_t size) const;
  std::span<const Update* const> updates_of_rows(const Updates& updates, int count);
  Norm own_copy(const std::optional<NormWeights>& norm, int width);

  std::shared_ptr<Runtime> runtime_;
  std::deque<std::vector<float>> norm_vectors_;
  std::optional<PagedAttention> attention_;
  std::map<int, Buffer> buffers_;
  std::vector<Op> ops_;
  std::optional<Head> head_;
  Scratch logits_;
  NextStep next_step_;
  const pid_t process_ = getpid();
  std::vector<int32_t> all_rows_;
  // The adapter of each token and of each output row. Both are empty if no sequence has one.
  std::vector<int32_t> token_adapters_, output_adapters_;
  std::vector<const Update*> row_updates_;
};

}  // namespace headstart
