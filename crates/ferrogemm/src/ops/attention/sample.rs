//! Sample calls of attention.

use super::job::{JOINED_SIZE, KEY_SCALES, LATENT_SIZE, ROPE_SIZE, SCALED_BYTES};
use super::options::HEAD_SIZES;
use super::tiling::AttentionTiling;
use super::{Attention, Causal, LatentAttention, PagedAttention};
use crate::DType::{self, BF16, E4M3, F16, F32, I32, I64, U8};
use crate::device::KernelPath;
use crate::sample::{Array, Rig, Sample, draw};
use crate::{PageTable, Result};

const LATENT_SCALE: f32 = 0.03;

pub(crate) const SAMPLES: &[Sample] = &[
    Sample::within(2e-3, "attention", causal_gqa),
    // Two tiles of rows. Whole pages go by TMA, and the last does not.
    Sample::within(2e-3, "attention, paged prefill", |rig| {
        paged_gqa(rig, [F16; 2], [35, 4, 64], &[150])
    }),
    Sample::within(2e-3, "attention, split decoding", |rig| {
        paged_gqa(rig, [F16; 2], [1, 20, 64], &[530, 0, 5])
    }),
    Sample::within(2e-3, "attention, decoding in clusters", |rig| {
        paged_gqa(rig, [F16; 2], [1, 5, 64], &[200, 0])
    }),
    Sample::within(1e-2, "attention, E4M3 decoding", |rig| {
        paged_gqa(rig, [BF16, E4M3], [2, 5, 128], &[140, 3])
    }),
    Sample::within(1e-2, "attention, MLA", |rig| paged_latent(rig, BF16, 12)),
    Sample::within(1e-2, "attention, MLA over E4M3", |rig| paged_latent(rig, E4M3, 20)),
    Sample::within(1e-2, "attention, MLA over E4M3 with few heads", |rig| {
        paged_latent(rig, E4M3, 12)
    }),
    Sample::within(1e-2, "attention, sparse over 656 bytes", sparse_scaled),
];

/// Where an [`AttentionLayer`] finds its keys.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum AttentionForm {
    /// [`Attention`], with heads of this size.
    Dense(usize),
    /// [`PagedAttention`], with heads of this size.
    Paged(usize),
    /// [`LatentAttention::paged`].
    Latent,
    /// [`LatentAttention::sparse`].
    Sparse,
}

/// What a model fixes of its attention.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct AttentionLayer {
    /// The operation.
    pub form: AttentionForm,
    /// BF16 or FP16.
    pub float: DType,
    /// Whether there is a sliding window.
    pub has_window: bool,
    /// Whether there is a soft cap.
    pub has_cap: bool,
}

impl AttentionLayer {
    /// The latent values of a key that [`LatentAttention`] takes, and those with RoPE.
    pub const LATENT_SIZES: [usize; 2] = [LATENT_SIZE, ROPE_SIZE];

    /// Whether [`Attention`] takes heads of keys and of values of these sizes.
    pub fn takes(sizes: [usize; 2]) -> bool {
        HEAD_SIZES.contains(&sizes)
    }

    /// Asks for all of the layer's kernels. Batches, heads and lengths only choose among the tilings.
    pub fn call(self, rig: &mut Rig) -> Result<()> {
        let Some((spec, path)) = rig.gpu() else { return Ok(()) };
        let shared_bytes = spec.shared_bytes_per_block;
        let (head_size, caches) = match self.form {
            AttentionForm::Dense(size) => (size, vec![self.float]),
            AttentionForm::Paged(size) => (size, vec![self.float, E4M3]),
            _ if self.float == BF16 => (JOINED_SIZE, vec![BF16, E4M3, U8]),
            _ => (JOINED_SIZE, vec![self.float, E4M3]),
        };
        let decode = |rig: &mut Rig, index, tokens| {
            caches
                .iter()
                .try_for_each(|&stored| self.decode(rig, [tokens, head_size], [stored, index]))
        };
        // Left to itself, one query takes the tiling for few rows wherever that is allowed.
        decode(rig, I64, 1)?;
        let is_dense = matches!(self.form, AttentionForm::Dense(_));
        for tiling in AttentionTiling::all(path != KernelPath::Hopper, head_size as u32) {
            if tiling.suits(shared_bytes) && !tiling.has_few_rows() && (tiling.gathers || is_dense)
            {
                rig.force(&tiling.to_string());
                decode(rig, I32, 1)?;
                // Latent queries of two tokens in one warp are never restated as FP16.
                decode(rig, I32, 2)?;
            }
        }
        Ok(())
    }

    /// One head over one page, whose keys have [`SCALED_BYTES`] if they are stored as bytes.
    fn decode(
        self,
        rig: &mut Rig,
        [tokens, head_size]: [usize; 2],
        [stored, index]: [DType; 2],
    ) -> Result<()> {
        let sizes = HEAD_SIZES.into_iter().find(|sizes| sizes[0] == head_size);
        let sizes = sizes.unwrap_or([if stored == U8 { SCALED_BYTES } else { head_size }; 2]);
        let [key, value] = sizes.map(|size| rig.integers(stored, &[1, 1, 1, size]));
        let [pages, lengths] = [&[1, 1][..], &[1]].map(|shape| rig.drawn(index, shape, &[0.0]));
        let (key, value, pages, lengths) = (key?, value?, pages?, lengths?);
        let table = PageTable::dense(pages.view(), lengths.view());
        let shape: &[usize] = match self.form {
            AttentionForm::Dense(_) => &[1, 1, tokens, head_size],
            AttentionForm::Paged(_) | AttentionForm::Latent => &[1, tokens, 1, head_size],
            AttentionForm::Sparse => &[1, 1, head_size],
        };
        let query = rig.integers(self.float, shape)?;
        let [query, key, value] = [&query, &key, &value].map(Array::view);

        // The three builders share these methods, but no trait.
        macro_rules! run {
            ($call:expr) => {{
                let call = if self.has_window { $call.window(1) } else { $call };
                rig.run::<1>(&if self.has_cap { call.soft_cap(1.0) } else { call }).map(drop)
            }};
        }
        match self.form {
            AttentionForm::Dense(_) => {
                run!(Attention::new(query, key, value).causal(Causal::BottomRight))
            }
            AttentionForm::Paged(_) => run!(PagedAttention::new(query, key, value, table)),
            AttentionForm::Latent => run!(LatentAttention::paged(query, key, table, 1.0)),
            AttentionForm::Sparse => run!(LatentAttention::sparse(query, key, pages.view(), 1.0)),
        }
    }
}

fn causal_gqa(rig: &mut Rig) -> Result<()> {
    let (query, keys) = (rig.reals(F16, &[1, 2, 150, 64])?, [1, 1, 210, 64]);
    let (key, value) = (rig.reals(F16, &keys)?, rig.reals(F16, &keys)?);
    let attention = Attention::new(query.view(), key.view(), value.view());
    rig.run::<1>(&attention.causal(Causal::BottomRight)).map(drop)
}

/// Sequences that share a cache's pages, each in another order.
struct Sequences {
    page_count: usize,
    pages: Array,
    lengths: Array,
}

impl Sequences {
    fn new(rig: &mut Rig, lengths: &[i32], page_size: usize) -> Result<Self> {
        let page_count = (*lengths.iter().max().unwrap_or(&0) as usize).div_ceil(page_size);
        let page =
            |entry: usize| (page_count - 1 - (entry + entry / page_count) % page_count) as i32;
        let pages = Vec::from_iter((0..lengths.len() * page_count).map(page));
        let pages = rig.indices(&[lengths.len(), page_count], &pages)?;
        Ok(Self { page_count, pages, lengths: rig.indices(&[lengths.len()], lengths)? })
    }

    fn table(&self) -> PageTable<'_> {
        PageTable::dense(self.pages.view(), self.lengths.view())
    }
}

fn paged_gqa(
    rig: &mut Rig,
    [float, stored]: [DType; 2],
    [tokens, heads, head_size]: [usize; 3],
    lengths: &[i32],
) -> Result<()> {
    let sequences = Sequences::new(rig, lengths, 16)?;
    let query = rig.reals(float, &[lengths.len(), tokens, heads, head_size])?;
    let cache = [sequences.page_count, 16, 1, head_size];
    let (key, value) = (rig.reals(stored, &cache)?, rig.reals(stored, &cache)?);
    let attention = PagedAttention::new(query.view(), key.view(), value.view(), sequences.table());
    rig.run::<1>(&attention).map(drop)
}

fn paged_latent(rig: &mut Rig, stored: DType, heads: usize) -> Result<()> {
    let sequences = Sequences::new(rig, &[170, 3], 64)?;
    let query = rig.reals(BF16, &[2, heads, JOINED_SIZE])?;
    let cache = rig.reals(stored, &[sequences.page_count, 64, JOINED_SIZE])?;
    let table = sequences.table();
    rig.run::<1>(&LatentAttention::paged(query.view(), cache.view(), table, LATENT_SCALE)).map(drop)
}

fn sparse_scaled(rig: &mut Rig) -> Result<()> {
    let (slots, values) = (50, [-3.0, -1.25, -0.5, 0.0, 0.375, 1.0, 2.5]);
    let cache = rig.filled(U8, &[slots, SCALED_BYTES], |random, _| {
        let key = [
            (E4M3, LATENT_SIZE, &values[..]),
            (F32, KEY_SCALES, &[0.3, 0.7, 1.1]),
            (BF16, ROPE_SIZE, &values),
        ];
        let parts = (0..slots).flat_map(|_| key);
        parts.flat_map(|(dtype, count, choices)| draw(random, dtype, count, choices)).collect()
    })?;
    // Some lie before the cache, and some after it.
    let indices = Vec::from_iter((0..2 * 45).map(|entry| entry * 13 % 59 - 4));
    let (query, indices) =
        (rig.reals(BF16, &[2, 12, JOINED_SIZE])?, rig.indices(&[2, 45], &indices)?);
    let call = LatentAttention::sparse(query.view(), cache.view(), indices.view(), LATENT_SCALE);
    rig.run::<1>(&call).map(drop)
}
