#include "offsim/api/results.hpp"
#include "offsim/schedules/policy.hpp"
#include "offsim/workloads/catalog.hpp"
#include "offsim/workloads/machines/cards.hpp"

namespace offsim {
inline namespace api {
namespace {

// The index counts weights as they were recorded. A language model's checkpoint may store them quantised.
CatalogEntry as_stored(CatalogEntry entry) {
  if (!entry.components.front().class_name.ends_with("ForCausalLM") || entry.components.size() > 1)
    return entry;
  const Workload workload = load_entry(entry);
  entry.description = workload.description;
  entry.components.front().weight_bytes = totals(workload).weight_bytes;
  return entry;
}

Json listed_workload(const CatalogEntry& workload) {
  Json row{{"name", workload.name}, {"description", workload.description}, {"settings", workload.settings}};
  Bytes weights;
  for (const CatalogEntry::Part& part : workload.components) {
    weights += part.weight_bytes;
    row["components"].push_back(part.name);
    row["parts"].push_back(
        {{"name", part.name}, {"class", part.class_name}, {"weight_bytes", part.weight_bytes.count()}});
  }
  row["weight_bytes"] = weights.count();
  return row;
}

Json listed_card(const Card& card) {
  constexpr const char* kForms[] = {"desktop", "laptop", "server"};
  return {{"name", card.name},
          {"form", kForms[static_cast<std::size_t>(card.form)]},
          {"device_memory_bytes", card.memory.count()},
          {"ram_bytes", assumed_ram(card.form).count()},
          {"link", card.link},
          {"matmul_flops_per_s", machine_of(card).matmul_rate.value}};
}

Json listed_policy(const PolicyInfo& policy) {
  Json options = Json::array();
  for (const OptionInfo& option : policy.options) {
    options.push_back({{"name", option.name},
                       {"values", option.values},
                       {"default", option.default_value},
                       {"help", option.help}});
  }
  Json row{{"name", policy.name}, {"help", policy.help}, {"options", options}, {"runtime", nullptr}};
  if (const Runtime& runtime = find_policy(policy.name).runtime; !runtime.name.empty())
    row["runtime"] = {{"name", runtime.name}, {"version", runtime.version}, {"was_run", runtime.was_run}};
  return row;
}

}  // namespace

Result listing() {
  Json fields = result_json("list");
  for (const CatalogEntry& workload : catalog_entries())
    fields["workloads"].push_back(listed_workload(as_stored(workload)));
  for (const std::string& name : preset_names())
    fields["gpus"].push_back(Json::parse(machine_to_json(preset(name))));
  for (const Card& card : cards()) fields["cards"].push_back(listed_card(card));
  for (const PolicyInfo& policy : list_policies()) fields["schedules"].push_back(listed_policy(policy));
  // It is no policy: it needs a run, and not a workload.
  fields["run_schedules"].push_back(
      {{"name", "as-recorded"},
       {"help", "A run file's or trace's own operations, timed anew by `simulate`"}});
  return {std::move(fields)};
}

}  // namespace api
}  // namespace offsim
