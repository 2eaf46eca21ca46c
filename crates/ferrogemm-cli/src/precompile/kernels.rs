//! Finds every kernel that some layers need, at any number of tokens.

use std::collections::BTreeSet;
use std::sync::{Mutex, PoisonError};

use ferrogemm::internals::{GemmLayer, RecordedKernel, Search, Tuning};
use ferrogemm::{DeviceSpec, Result, Settings};

use super::layer::Layer;

/// Plans for one of the turns. Any thread may call it.
pub type Turn<'a> = &'a (dyn Fn(usize) -> Result<()> + Sync);

/// The kernels of `layers` for up to `most_tokens`, under each of the `settings`, in order of name.
/// `run_turns` gets a count, and must take each turn below it.
pub fn needed<E>(
    layers: &[Layer],
    device: &DeviceSpec,
    settings: &[Settings],
    most_tokens: usize,
    run_turns: impl FnOnce(usize, Turn<'_>) -> std::result::Result<(), E>,
) -> std::result::Result<Vec<RecordedKernel>, E> {
    // A tuned plan serves a single token count, so it can lie inside a window.
    let tuning = Tuning::path().and_then(|path| Tuning::read(&path).ok());
    let is_tuned = tuning.unwrap_or_default() != Tuning::default();
    let mut turns = Vec::new();
    for layer in layers {
        let most = if layer.depends_on_tokens() { most_tokens } else { 1 };
        let widest =
            |first| if is_tuned { 1 } else { Search::safe_window(first, tokens_per_row(layer)) };
        for search in Search::turns(most, widest) {
            turns.extend(settings.iter().map(|&settings| (layer, settings, search.clone())));
        }
    }
    let found = Mutex::new(BTreeSet::new());
    run_turns(turns.len(), &|index| {
        let (layer, settings, search) = &turns[index];
        let kernels = search.kernels(device, *settings, |stream, m| layer.call(stream, m))?;
        found.lock().unwrap_or_else(PoisonError::into_inner).extend(kernels);
        Ok(())
    })?;
    Ok(found.into_inner().unwrap_or_else(PoisonError::into_inner).into_iter().collect())
}

fn tokens_per_row(layer: &Layer) -> Option<usize> {
    match layer {
        Layer::Product(GemmLayer { experts: Some(_), .. }) => Some(1),
        Layer::Moe(sizes, _) => Some(sizes.total / sizes.top_k),
        _ => None,
    }
}
