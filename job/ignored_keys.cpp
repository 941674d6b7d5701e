#include "job/ignored_keys.h"

#include <sstream>

namespace meshtrain::job {
namespace {

// As of torchtitan 0.2.2. `name=value` gives the value that asks for nothing, and `name?` is a
// boolean that has no such value. A `!` marks a key without whose effect the run would be another.
constexpr const char* kTable = R"(
[job] config_file save_config_file="" !custom_config_module=""
[metrics] save_for_all_ranks=false enable_wandb=false
[model] converters=[] print_after_conversion?
[optimizer] implementation early_step_in_backward=false
[training] dataset="c4_test" enable_cpu_offload=false dtype="float32" gc_freq gc_debug?
[training.dataloader] num_workers persistent_workers? pin_memory? prefetch_factor
[parallelism] pipeline_parallel_schedule_csv="" pipeline_parallel_expert_parallel_overlap?
    context_parallel_load_balancer="headtail" expert_parallel_comm_backend
[checkpoint] enable_ft_dataloader_checkpoints? initial_load_in_hf_quantized?
    !exclude_from_loading=[] enable_first_step_checkpoint=false !create_seed_checkpoint=false
[activation_checkpoint] per_op_sac_force_recompute_mm_shapes_by_fqns early_stop? memory_budget
    visualize_memory_budget_pareto=false preserve_rng_state? determinism_check debug=false
[compile] enable=false components backend
[quantize.linear.float8] enable_fsdp_float8_all_gather?
    precompute_float8_dynamic_scale_for_fsdp? recipe_name filter_fqns emulate?
[quantize.linear.mx] mxfp8_dim1_cast_kernel_choice recipe_name filter_fqns
[quantize.grouped_mm] float8.fqns mx.recipe_name mx.fqns
[comm] trace_buf_size save_traces_folder save_traces_file_prefix !mode="default"
[memory_estimation] !enable=false disable_fake_mode?
[fault_tolerance] enable=false process_group process_group_timeout_ms replica_id group_size
    min_replica_size semi_sync_method
[experimental] !custom_import="" !custom_args_module=""
[validation] dataset
[validation.dataloader] num_workers persistent_workers? pin_memory? prefetch_factor
[debug] deterministic_warn_only? !moe_force_load_balance=false
)";

std::vector<IgnoredKey> parse_table() {
  std::vector<IgnoredKey> keys;
  std::istringstream words(kTable);
  std::string prefix;
  for (std::string word; words >> word;) {
    if (word.starts_with('[')) {
      prefix = word.substr(1, word.size() - 2) + ".";
      continue;
    }
    const bool changes_the_run = word.starts_with('!');
    if (changes_the_run) word.erase(0, 1);
    const size_t end = word.find_first_of("=?");
    keys.push_back({.name = prefix + word.substr(0, end),
                    .is_boolean = word.ends_with('?') || word.ends_with("=false"),
                    .neutral_value = end == std::string::npos ? "" : word.substr(end + 1),
                    .changes_the_run = changes_the_run});
  }
  return keys;
}

}  // namespace

const std::vector<IgnoredKey>& ignored_keys() {
  static const std::vector<IgnoredKey> keys = parse_table();
  return keys;
}

}  // namespace meshtrain::job
