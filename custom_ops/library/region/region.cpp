#include "library/region/region.h"

#include <algorithm>
#include <utility>

namespace onnxopt {

Region::Region(const NodeInfo& node, std::span<const OpDefinition> ops,
               ExecutorFactory* make_executor)
    : graph_(node, ops), executor_(make_executor(graph_, node)) {}

void Region::run(const RunContext& context) const {
  std::unique_ptr<RunState> state = acquire_state();  // dropped if the run throws
  const CacheLengths previous_lengths = std::exchange(state->cache_lengths, {});
  PlanKey key = read_inputs(context, *state);
  std::shared_ptr<const ExecutionPlan> plan = find_plan(key);
  if (!plan) plan = add_plan(context, *state, std::move(key));
  const bool is_other_plan = plan != state->plan;
  if (is_other_plan) {
    state->plan = std::move(plan);
    state->shapes = state->plan->shapes;
    state->prepared_addresses.clear();
  }
  if (!state->cache_lengths.empty() &&
      (is_other_plan || state->cache_lengths != previous_lengths)) {
    state->prepared_cache_lengths.clear();
    resize_caches(graph_, context, *state->plan, state->inputs, state->calls, state->shapes);
  }
  for (size_t index = 0; index < graph_.output_variables().size(); ++index) {
    const size_t variable = graph_.output_variables()[index];
    state->addresses[variable] = context.allocate_output(index, state->shapes[variable]);
  }
  executor_->execute(context, *state);

  const std::lock_guard lock(mutex_);
  idle_states_.push_back(std::move(state));
}

std::unique_ptr<RunState> Region::acquire_state() const {
  const std::lock_guard lock(mutex_);
  if (idle_states_.empty()) return std::make_unique<RunState>(graph_);
  std::unique_ptr<RunState> state = std::move(idle_states_.back());
  idle_states_.pop_back();
  return state;
}

Region::PlanKey Region::read_inputs(const RunContext& context, RunState& state) const {
  PlanKey key;
  key.reserve(8 * state.inputs.size());
  for (size_t index = 0; index < state.inputs.size(); ++index) {
    const Variable& variable = graph_.variables()[index];
    const Tensor& input = state.inputs[index] = context.get_input(graph_.input_indices()[index]);
    require(input.onnx_type == variable.onnx_type, "input ", graph_.input_indices()[index],
            " has ONNX type ", input.onnx_type, ", but is declared with ", variable.onnx_type);
    state.addresses[index] = const_cast<void*>(input.data);
    key.push_back(input.shape.size());
    key.insert(key.end(), input.shape.begin(), input.shape.end());
    if (variable.cache_axis && variable.cache_axis <= input.shape.size()) {
      state.cache_lengths.push_back(std::exchange(key.end()[-variable.cache_axis], 0));
    }
    if (variable.sets_shapes && input.onnx_type == get_onnx_type(IndexType::kI64)) {
      const auto* values = static_cast<const int64_t*>(input.data);
      key.insert(key.end(), values, values + count_elements(input.shape));
    }
  }
  return key;
}

std::shared_ptr<const ExecutionPlan> Region::find_plan(const PlanKey& key) const {
  const std::lock_guard lock(mutex_);
  const auto entry = plans_.find(key);
  if (entry == plans_.end()) return nullptr;
  entry->second.last_use = ++run_count_;
  return entry->second.plan;
}

std::shared_ptr<const ExecutionPlan> Region::add_plan(const RunContext& context, RunState& state,
                                                      PlanKey key) const {
  state.prepared_addresses.clear();
  auto plan = std::make_shared<ExecutionPlan>(
      make_plan(graph_, context, state.inputs, state.calls, executor_->get_min_packed_rows()));
  plan->executor_state = executor_->create_plan_state();

  decltype(plans_)::node_type evicted;  // destroyed after the lock is released
  const std::lock_guard lock(mutex_);
  if (plans_.size() >= kMaxRegionPlanCount) {
    evicted = plans_.extract(std::ranges::min_element(
        plans_, {}, [](const auto& entry) { return entry.second.last_use; }));
  }
  // A concurrent run may have added the same plan.
  return plans_.try_emplace(std::move(key), plan, ++run_count_).first->second.plan;
}

}  // namespace onnxopt
