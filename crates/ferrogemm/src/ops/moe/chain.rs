//! Chooses the kernels that a layer runs through.

use super::layer::Layer;
use super::workspace::{Chain, Workspace};
use crate::device::{KernelPath, Resources};
use crate::format::SCALE_BLOCK;
use crate::ops::gemm::Feed;
use crate::{Error, Result, Settings};

/// The cost of one more kernel in the chain, apart from its traffic.
const ACTIVATION_START_US: f32 = 2.5;
/// Unsorted slots that chose the same expert each read its weights. Up to one in this many may.
const SLOTS_PER_REPEAT: usize = 10;
/// A warp reads this many ids at once.
const MOST_UNSORTED_SLOTS: usize = 32;
/// Gathering is slower than TMA, which stays hidden while experts have at most this many rows.
const MOST_GATHERED_ROWS: usize = 128;
/// Up to here, the activation's pass over one expert's rows is shorter than what wide tiles lose.
const MOST_UNFUSED_DENSE_ROWS: usize = 64;

const NAMES: [(&str, Chain); 4] = [
    ("short", Chain::Short),
    ("unfused", Chain::Unfused),
    ("fused", Chain::Fused),
    ("gathering", Chain::Gathering),
];

/// A layer's plan is a chain's name, perhaps followed by `_` and its products' plan. Returns the
/// forced chain, and the settings for the products.
fn split_forced(settings: Settings) -> (Option<Chain>, Settings) {
    let parts = |(name, chain)| Some((chain, settings.forced?.strip_prefix(name)?));
    match NAMES.into_iter().find_map(parts) {
        Some((chain, rest)) => {
            (Some(chain), Settings { forced: rest.strip_prefix('_'), ..settings })
        }
        None => (None, settings),
    }
}

/// The chain, and the settings for its products.
pub(super) fn choose(
    layer: &Layer,
    resources: &Resources,
    settings: Settings,
) -> Result<(Chain, Settings)> {
    let (forced, settings) = split_forced(settings);
    let chain = match forced {
        None => cheapest(layer, resources, settings),
        Some(chain) if !suits(layer, chain) => {
            return Err(Error::invalid(
                "gate_up",
                "sizes and scales that suit the forced chain",
                "others",
            ));
        }
        Some(chain) => nearest(chain, resources.path),
    };
    Ok((chain, settings))
}

/// The chain itself, or else what the path has in its place.
fn nearest(chain: Chain, path: KernelPath) -> Chain {
    match (path, chain) {
        (KernelPath::Hopper, _) => chain,
        (KernelPath::Blackwell, Chain::Fused | Chain::Gathering) => Chain::Fused,
        _ => Chain::Unfused,
    }
}

fn suits(layer: &Layer, chain: Chain) -> bool {
    match chain {
        Chain::Unfused => true,
        _ if !layer.is_fp8_swiglu() => false,
        Chain::Fused => {
            layer.gate_up.weights.scales.is_some_and(|scales| scales.rows_per_scale() > 1)
                && layer.intermediate.is_multiple_of(SCALE_BLOCK)
        }
        // There is nothing to gather, and activating in the second product gains no time.
        Chain::Gathering | Chain::Short if layer.is_dense => false,
        Chain::Gathering => suits(layer, Chain::Fused) && layer.hidden.is_multiple_of(SCALE_BLOCK),
        Chain::Short => {
            let x = &layer.x.values;
            let projected = Workspace::at(0, layer, chain).0.projected;
            layer.x.scales.is_none()
                && layer.down.is_block_fp8()
                && layer.slot_ids().is_some()
                && Feed::Quantize(x.dtype).can_read(x, layer.hidden)
                && Feed::Activate.can_read(&projected, layer.intermediate)
        }
    }
}

fn cheapest(layer: &Layer, resources: &Resources, settings: Settings) -> Chain {
    let is_open = |chain| nearest(chain, resources.path) == chain && suits(layer, chain);
    if has_few_repeats(layer) && settings.forced.is_none() && is_open(Chain::Short) {
        return Chain::Short;
    }
    // The estimates depend on the number of tokens.
    if settings.batch_invariant
        || (layer.is_dense && layer.tokens <= MOST_UNFUSED_DENSE_ROWS)
        || !is_open(Chain::Fused)
        || !fusing_pays(layer, resources, settings)
    {
        return Chain::Unfused;
    }
    let spares_copies = layer.expected_rows >= 2 * layer.tokens;
    let is_hidden = layer.expected_rows <= MOST_GATHERED_ROWS * layer.experts;
    let gathers =
        spares_copies && is_hidden && settings.forced.is_none() && is_open(Chain::Gathering);
    if gathers { Chain::Gathering } else { Chain::Fused }
}

/// Whether the slots are few, and few of them are likely to choose an expert that an earlier one has.
fn has_few_repeats(layer: &Layer) -> bool {
    let Layer { tokens, experts, expected_rows, .. } = *layer;
    // Half of the other tokens come earlier.
    layer.slots() <= MOST_UNSORTED_SLOTS
        && expected_rows * (tokens - 1) * SLOTS_PER_REPEAT <= 2 * tokens * experts
}

/// Fusing takes wide tiles, which waste the GPU when experts have few rows or the tiles are too few.
fn fusing_pays(layer: &Layer, resources: &Resources, settings: Settings) -> bool {
    let estimate = |chain| {
        let job = Workspace::at(0, layer, chain).0.gate_up_job(layer);
        job.plan(resources, settings).map_or(f32::INFINITY, |plan| plan.microseconds())
    };
    // Gates and ups go out and come back, and FP8 activations go out.
    let value_bytes = 4 * layer.projected_type.size() + 1;
    let bytes = value_bytes as f32 * layer.expected_rows as f32 * layer.intermediate as f32;
    let pass = ACTIVATION_START_US + bytes / (1000.0 * resources.memory_gb_per_s as f32);
    estimate(Chain::Fused) < estimate(Chain::Unfused) + pass
}
