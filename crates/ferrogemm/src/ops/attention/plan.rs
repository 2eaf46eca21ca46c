//! Chooses an attention kernel, and the order in which its blocks take the tiles.

use super::cluster;
use super::job::{AttentionJob, CacheFormat, Heads, KeyIndex};
use super::kernel::AttentionKernel;
use super::parameters::{HeadsView, Work};
use super::split::{self, FEW_TOKENS};
use super::tiling::AttentionTiling;
use crate::cuda::driver::Launch;
use crate::device::{KernelPath, Resources};
use crate::jit::KernelSpec;
use crate::kernel::VECTOR_BYTES;
use crate::tensor::check::MAX_AXIS;
use crate::{Causal, DType, Error, Result, Settings};

/// Up to this many rounds of pairs, balance matters more than finding keys in L2.
const FEW_ROUNDS: usize = 3;
/// The keys and values of a band of heads may take one part in this many of L2.
const L2_PARTS: usize = 4;
/// Weights may reach two to this power.
const LOG2_SLACK: f32 = 4.0;
/// From this many keys on, splitting them pays for gathering and merging.
const MANY_KEYS: usize = 2048;
/// Along a grid's second and third axes.
const MOST_GRID_ROWS: usize = u16::MAX as usize;

pub(crate) struct AttentionPlan {
    pub kernel: AttentionKernel,
    /// The one that other lengths of the keys would take.
    pub standby: Option<AttentionKernel>,
    pub launch: Launch,
    /// Without its page table and its scratch memory.
    pub work: Work,
}

/// Whether every row is a run of aligned 16-byte pieces.
pub(crate) fn has_vectors(view: &Heads) -> bool {
    let [batch, head, row] = view.strides.map(|stride| stride * view.dtype.size());
    view.col_stride == 1
        && (view.address as usize | batch | head | row).is_multiple_of(VECTOR_BYTES)
}

pub(crate) fn plan(
    job: &AttentionJob,
    resources: &Resources,
    settings: Settings,
) -> Result<AttentionPlan> {
    let [usual, for_many_keys] = choose_tilings(job, resources, settings.forced)?;
    let [batch, heads, queries] = job.query.shape;
    let has_many_keys = match usual.is_clustered() {
        true => !cluster::pays(job, &usual, batch * heads / pack_of(job), resources),
        false => mean_keys(job) >= MANY_KEYS.max(4 * mean_queries(job)),
    };
    let [tiling, other] =
        if has_many_keys { [for_many_keys, usual] } else { [usual, for_many_keys] };
    let kernel = kernel_for(job, tiling, settings);
    let standby = (other != tiling).then(|| kernel_for(job, other, settings));
    let shared_bytes = kernel.shared_bytes();
    let fits = |&blocks: &u32| shared_bytes <= resources.shared_bytes_for_each(blocks);
    let fitting = (1..=tiling.blocks_per_sm).rfind(fits).unwrap_or(1);
    let resident = resources.sms * resources.blocks_per_sm(fitting);

    let pack = if tiling.gathers { pack_of(job) } else { 1 };
    let (heads, rows) = (heads / pack, queries * pack);
    let units_of = |unit_rows: usize| {
        let per_head = match job.query_offsets {
            None => rows.div_ceil(unit_rows),
            Some(_) => job.sequences + rows / unit_rows,
        };
        per_head.saturating_mul(batch * heads)
    };
    let (singles, pairs) = (units_of(tiling.rows as usize), units_of(2 * tiling.rows as usize));
    if i32::try_from(singles).is_err() {
        return Err(Error::Unsupported("attention has too many tiles for one launch".into()));
    }
    // Under a causal mask, tiles differ in cost. Persistent blocks cannot make up for that as they
    // go, so they take pairs. Otherwise the longest tiles of several heads go first.
    let is_uneven = job.causal.is_some() && most_queries(job) > FEW_TOKENS;
    let is_ragged = job.query_offsets.is_some();
    // Packed heads have few tiles each, so pairs of them could leave blocks idle.
    let is_many = pairs > FEW_ROUNDS * resources.sms as usize || (is_ragged && !tiling.gathers);
    let is_paired = is_uneven && is_many && tiling.is_persistent();
    let group = job.gqa_group_size() / pack;
    let head_bytes =
        mean_keys(job).max(1) * (job.head_size + job.value_size) * job.key.dtype.size();
    let band = match is_uneven {
        true if !is_many => batch * heads,
        true if !is_paired => (resources.l2_bytes as usize / L2_PARTS / head_bytes).max(1) * group,
        _ => 1,
    };
    let units = if is_paired { pairs } else { singles } as u32;
    let may_split =
        tiling.gathers && !tiling.is_clustered() && resources.may_split_k && resources.has_scratch;
    let split = may_split.then(|| split::terms(job, &tiling, pack, resident as usize)).flatten();
    let blocks = match split {
        Some(split) => split.teams.value * split.team.value,
        None if tiling.is_persistent() => resident.min(units),
        None => units,
    };
    let launch =
        Launch { shared_bytes, ..Launch::new(blocks, tiling.threads(job.format), settings) };
    let launch = if tiling.is_clustered() {
        let cluster = cluster::size(job, &tiling, batch * heads, resources);
        Launch { grid: [cluster, heads as u32, batch as u32], cluster, ..launch }
    } else {
        launch
    };

    let work = Work {
        split: split.unwrap_or_default(),
        pack: pack.into(),
        heads: heads as u32,
        all_heads: (batch * heads) as u32,
        group: group.into(),
        band: band.min(batch * heads) as u32,
        units,
        is_paired: is_paired.into(),
        reads_keys_once: u32::from(
            group == 1 && !kernel.is_sparse && most_queries(job) * pack <= tiling.rows as usize,
        ),
        ..unplanned_work(job)
    };
    Ok(AttentionPlan { kernel, standby, launch, work })
}

fn kernel_for(job: &AttentionJob, tiling: AttentionTiling, settings: Settings) -> AttentionKernel {
    // The 16 rows of a warp share the scale of their FP16 form, so they must be one token's.
    let [_, heads, queries] = job.query.shape;
    let keeps_tokens_apart = heads.is_multiple_of(16) || queries == 1;
    let restates = tiling.is_latent()
        && !tiling.is_portable
        && !tiling.has_few_rows()
        && job.format == CacheFormat::Fp8
        && keeps_tokens_apart
        && !settings.batch_invariant
        && job.soft_cap.is_none();
    AttentionKernel {
        tiling,
        element: job.query.dtype,
        multiplicand: if restates { DType::F16 } else { job.query.dtype },
        format: job.format,
        is_sparse: matches!(job.keys, KeyIndex::Sparse(_)),
        has_window: job.window.is_some(),
        has_cap: job.soft_cap.is_some(),
        negates: job.negates(),
    }
}

/// What follows from the job alone.
fn unplanned_work(job: &AttentionJob) -> Work {
    let sinks = job.sinks.map(|sinks| HeadsView {
        address: sinks.address,
        col_bytes: (sinks.col_stride * sinks.dtype.size()) as u64,
        ..HeadsView::default()
    });
    let key_offsets = if let KeyIndex::Ragged(offsets) = job.keys { Some(offsets) } else { None };
    Work {
        out: job.out.into(),
        lse: job.lse.map(Into::into).unwrap_or_default(),
        sinks: sinks.unwrap_or_default(),
        query_offsets: job.query_offsets.into(),
        key_offsets: key_offsets.into(),
        sequences: job.sequences as u32,
        queries: job.query.shape[2] as i32,
        keys: job.capacity() as i32,
        mask: match job.causal {
            None => 0,
            Some(Causal::TopLeft) => 1,
            Some(Causal::BottomRight) => 2,
        },
        window: job.window.unwrap_or(0) as i32,
        out_has_vectors: has_vectors(&job.out).into(),
        sinks_are_f32: job.sinks.is_some_and(|sinks| sinks.dtype == DType::F32).into(),
        log2_scale: job.log2_scale(),
        slack: (LOG2_SLACK / job.log2_scale()).min(f32::MAX / 4.0),
        cap_factor: job.cap_factor().unwrap_or(0.0),
        value_scale: job.value_scale,
        lse_factor: job.lse_factor(),
        ..Work::default()
    }
}

/// How many heads share a tile where the kernel gathers, so that their keys are read once.
fn pack_of(job: &AttentionJob) -> usize {
    let group = job.gqa_group_size();
    if job.query.shape[2] * group <= MAX_AXIS { group } else { 1 }
}

/// The queries of the longest sequence, if each of the others has one.
fn most_queries(job: &AttentionJob) -> usize {
    let others = job.query_offsets.map_or(0, |_| job.sequences - 1);
    job.query.shape[2].saturating_sub(others)
}

fn mean_keys(job: &AttentionJob) -> usize {
    match job.keys {
        KeyIndex::Ragged(_) => job.capacity().div_ceil(job.sequences),
        _ => job.capacity(),
    }
}

fn mean_queries(job: &AttentionJob) -> usize {
    job.query.shape[2] / job.query_offsets.map_or(1, |_| job.sequences)
}

/// The usual one, and that for keys that are worth splitting. The queries' shape alone decides both.
fn choose_tilings(
    job: &AttentionJob,
    resources: &Resources,
    forced: Option<&str>,
) -> Result<[AttentionTiling; 2]> {
    let is_cached = matches!(job.keys, KeyIndex::Paged(_) | KeyIndex::Sparse(_));
    let tilings = || {
        let all = AttentionTiling::all(resources.path != KernelPath::Hopper, job.head_size as u32);
        let takes_few_rows = job.format == CacheFormat::Fp8
            && resources.may_split_k
            && !matches!(job.keys, KeyIndex::Sparse(_));
        let takes_clusters = job.format == CacheFormat::Plain
            && resources.may_split_k
            && matches!(job.keys, KeyIndex::Paged(_))
            && job.query_offsets.is_none()
            && job.query.shape[..2].iter().all(|&size| size <= MOST_GRID_ROWS);
        all.filter(move |of| match of {
            _ if of.is_clustered() => {
                takes_clusters && job.query.shape[2] * pack_of(job) <= of.rows as usize
            }
            _ if of.has_few_rows() => takes_few_rows,
            _ => of.gathers || !is_cached,
        })
    };
    if let Some(name) = forced {
        let listed = tilings().find(|tiling| tiling.to_string() == name);
        return listed
            .map(|tiling| [tiling; 2])
            .ok_or_else(|| Error::invalid("tiling", "a listed one", name));
    }
    let suitable = |gathers: bool| {
        let general = tilings().filter(|of| !of.is_clustered());
        general.filter(move |of| of.gathers == gathers && of.suits(resources.shared_bytes))
    };
    // Of those that do not gather, the one under which the busiest multiprocessor ends soonest.
    let [batch, heads, queries] = job.query.shape;
    let time = |tiling: &AttentionTiling| {
        let rows = tiling.rows as usize;
        let per_head = match job.query_offsets {
            None => queries.div_ceil(rows),
            // A sequence's last tile is half full on average.
            Some(_) => (queries / rows + job.sequences / 2).max(job.sequences),
        };
        let rounds = per_head.saturating_mul(batch * heads).div_ceil(resources.sms as usize);
        rounds.saturating_mul(tiling.cost as usize)
    };
    let in_rows = suitable(false).min_by_key(time).filter(|_| mean_queries(job) > FEW_TOKENS);
    // Of the others, the smallest that holds a sequence's rows, or else the largest.
    let rows = most_queries(job).saturating_mul(pack_of(job));
    let gathering = suitable(true).find(|of| of.rows as usize >= rows).or(suitable(true).last());
    let usual = in_rows.or(gathering).ok_or_else(|| {
        let bytes = resources.shared_bytes;
        Error::Unsupported(format!("attention needs more than {bytes} bytes of shared memory"))
    })?;
    if let Some(clustered) = tilings().find(AttentionTiling::is_clustered) {
        return Ok([clustered, usual]);
    }
    let is_short_of_tiles =
        queries.div_ceil(128).saturating_mul(batch * heads) <= resources.sms as usize / 2;
    Ok([usual, gathering.filter(|_| is_short_of_tiles && resources.may_split_k).unwrap_or(usual)])
}
