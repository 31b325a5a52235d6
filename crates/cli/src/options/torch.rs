//! PyTorch's variables that stand in for options.

use std::env;

use rankwatch_core::types::config::Policy;

const POLICY_VARIABLES: [&str; 2] =
    ["TORCH_NCCL_ASYNC_ERROR_HANDLING", "NCCL_ASYNC_ERROR_HANDLING"];

/// The policy that PyTorch's variable stands for, and the sentence that announces it.
pub fn policy_from_torch() -> Option<(Policy, String)> {
    let mut set =
        POLICY_VARIABLES.into_iter().filter_map(|name| Some((name, env::var(name).ok()?)));
    // torchrun fills in 1 where the user has set nothing.
    let filled_in = env::var_os("TORCHELASTIC_RUN_ID").is_some();
    let (name, value) = set.find(|(name, value)| {
        !(value.trim().is_empty() || filled_in && *name == POLICY_VARIABLES[0] && value == "1")
    })?;
    let policy = match value.trim() {
        "0" => Policy::Observe,
        "1" => Policy::Teardown,
        "2" => Policy::Raise,
        "3" => Policy::Kill,
        _ => {
            return Some((
                Policy::Raise,
                format!("{name}={value} is not 0, 1, 2 or 3: the policy is raise"),
            ));
        }
    };
    Some((policy, format!("{name}={value} selects the policy {policy}; --policy overrides it")))
}

pub fn monitoring_is_off() -> bool {
    let value = env::var("TORCH_NCCL_ENABLE_MONITORING").unwrap_or_default().to_ascii_lowercase();
    ["0", "n", "no", "f", "false"].contains(&value.trim())
}
