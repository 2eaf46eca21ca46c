//! Chooses an attention kernel, and the order in which its blocks take the tiles.

use super::kernel::{AttentionKernel, AttentionTiling};
use super::parameters::Work;

use super::job::{AttentionJob, Heads, KeyIndex};
use crate::cuda::driver::Launch;
use crate::device::{KernelPath, Resources};
use crate::kernel::VECTOR_BYTES;
use crate::{Causal, Error, Result, Settings};

/// Up to this many rounds of pairs, balance matters more than finding keys in L2.
const FEW_ROUNDS: usize = 3;
/// The keys and values of a band of heads may take one part in this many of L2.
const L2_PARTS: usize = 4;

pub(crate) struct AttentionPlan {
    pub kernel: AttentionKernel,
    pub launch: Launch,
    pub work: Work,
    pub units: u32,
    pub is_paired: bool,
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
    let is_cached = matches!(job.keys, KeyIndex::Paged(_) | KeyIndex::Sparse(_));
    let has_options = job.window.is_some() || job.soft_cap.is_some() || job.sinks.is_some();
    if is_cached || has_options || ![64, 128].contains(&job.head_size) {
        return Err(Error::Unsupported("this form of attention runs only on the CPU".into()));
    }
    let tiling = choose_tiling(job, resources, settings.forced)?;
    let [batch, heads, queries] = job.query.shape;
    let sequences = job.query_offsets.map_or(0, |_| job.sequences);
    let units_of = |rows: usize| {
        let per_head =
            if sequences == 0 { queries.div_ceil(rows) } else { sequences + queries / rows };
        per_head.saturating_mul(batch * heads)
    };
    let (singles, pairs) = (units_of(tiling.rows as usize), units_of(2 * tiling.rows as usize));
    if i32::try_from(singles).is_err() {
        return Err(Error::Unsupported("attention has too many tiles for one launch".into()));
    }
    // Under a causal mask, tiles differ in cost. Persistent blocks cannot make up for that as they
    // go, so they take pairs. Otherwise the longest tiles of several heads go first.
    let is_many = sequences > 0 || pairs > FEW_ROUNDS * resources.sms as usize;
    let is_paired = job.causal.is_some() && is_many && !tiling.is_portable;
    let head_bytes = 2
        * job.key.shape[2].div_ceil(sequences.max(1)).max(1)
        * job.head_size
        * job.key.dtype.size();
    let band = match job.causal {
        Some(_) if !is_many => batch * heads,
        Some(_) if !is_paired => {
            (resources.l2_bytes as usize / L2_PARTS / head_bytes).max(1) * job.gqa_group_size()
        }
        _ => 1,
    };
    let units = if is_paired { pairs } else { singles } as u32;
    let blocks = if tiling.is_portable { units } else { resources.sms.min(units) };
    let launch = Launch {
        shared_bytes: tiling.shared_bytes(),
        ..Launch::new(blocks, tiling.threads(), settings)
    };

    let query_offsets = job.query_offsets.map(Into::into).unwrap_or_default();
    let key_offsets = match job.keys {
        KeyIndex::Ragged(offsets) => offsets.into(),
        _ => Default::default(),
    };
    let work = Work {
        out: job.out.into(),
        lse: job.lse.map(Into::into).unwrap_or_default(),
        query_offsets,
        key_offsets,
        sequences: sequences as u32,
        queries: queries as i32,
        keys: job.key.shape[2] as i32,
        heads: heads as u32,
        all_heads: (batch * heads) as u32,
        group: job.gqa_group_size() as u32,
        band: band.min(batch * heads) as u32,
        mask: match job.causal {
            None => 0,
            Some(Causal::TopLeft) => 1,
            Some(Causal::BottomRight) => 2,
        },
        out_has_vectors: has_vectors(&job.out).into(),
        log2_scale: job.log2_scale(),
        lse_factor: job.lse_factor(),
    };
    let kernel = AttentionKernel { tiling, element: job.query.dtype, negates: job.scale < 0.0 };
    Ok(AttentionPlan { kernel, launch, work, units, is_paired })
}

/// The one under which the busiest multiprocessor ends soonest.
fn choose_tiling(
    job: &AttentionJob,
    resources: &Resources,
    forced: Option<&str>,
) -> Result<AttentionTiling> {
    let is_portable = resources.path != KernelPath::Hopper;
    let mut tilings = AttentionTiling::all(is_portable, job.head_size as u32);
    if let Some(name) = forced {
        let listed = tilings.find(|tiling| tiling.to_string() == name);
        return listed.ok_or_else(|| Error::invalid("tiling", "a listed one", name));
    }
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
    tilings.filter(|tiling| tiling.suits(resources.shared_bytes)).min_by_key(time).ok_or_else(
        || {
            Error::Unsupported(format!(
                "attention needs more than {} bytes of shared memory",
                resources.shared_bytes
            ))
        },
    )
}
