//! Sample calls of the indexer.

use super::logits_kernel::{KeySource, LogitsKernel, LogitsProblem};
use super::top_k_kernel::TopKKernel;
use super::{IndexerKeys, IndexerLogits, IndexerTopK};
use crate::DType::{BF16, E4M3, F32, U8};
use crate::device::KernelPath;
use crate::sample::{Array, Rig, Sample, draw};
use crate::{DeviceSpec, Result};

const PAGE_KEYS: usize = 64;
/// The most queries that a sequence has in one step of speculative decoding.
const MOST_STEPS: usize = 4;
const USUAL: IndexerLayer = IndexerLayer { heads: 32, head_size: 128 };

pub(crate) const SAMPLES: &[Sample] = &[
    Sample::exact("indexer, ranged keys", |rig| USUAL.ranged(rig, logits)),
    Sample::exact("indexer, paged top k", |rig| USUAL.paged(rig, 1, top_k)),
    Sample::compiled("indexer, every source of keys", every_source),
];

/// The sizes that a model fixes.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct IndexerLayer {
    /// Heads of each query.
    pub heads: usize,
    /// Values in each head.
    pub head_size: usize,
}

/// A call on queries, their weights and keys.
type Call = fn(&mut Rig, [&Array; 2], IndexerKeys<'_>) -> Result<()>;

fn logits(rig: &mut Rig, [q, weights]: [&Array; 2], keys: IndexerKeys<'_>) -> Result<()> {
    rig.run(&IndexerLogits::new(q.view(), weights.view(), keys)).map(drop)
}

fn top_k(rig: &mut Rig, [q, weights]: [&Array; 2], keys: IndexerKeys<'_>) -> Result<()> {
    rig.run(&IndexerTopK::new(q.view(), weights.view(), keys).k(40)).map(drop)
}

impl IndexerLayer {
    /// Calls that need all of the layer's kernels. Of a batch's sizes, only its steps change those.
    pub fn call(self, rig: &mut Rig) -> Result<()> {
        [logits, top_k].into_iter().try_for_each(|call: Call| {
            self.ranged(rig, call)?;
            (1..=MOST_STEPS).try_for_each(|steps| self.paged(rig, steps, call))
        })
    }

    fn ranged(self, rig: &mut Rig, call: Call) -> Result<()> {
        let (Self { heads, head_size }, rows, keys) = (self, 5, 300);
        let (q, weights) =
            (rig.integers(E4M3, &[rows, heads, head_size])?, rig.integers(F32, &[rows, heads])?);
        let (values, scales) =
            (rig.integers(E4M3, &[keys, head_size])?, rig.powers_of_two(F32, &[keys])?);
        let starts = rig.indices(&[rows], &[0, 17, 40, 0, 299])?;
        let ends = rig.indices(&[rows], &[300, 200, 40, 65, 300])?;
        call(
            rig,
            [&q, &weights],
            IndexerKeys::ranged(values.view(), scales.view(), starts.view(), ends.view()),
        )
    }

    fn paged(self, rig: &mut Rig, steps: usize, call: Call) -> Result<()> {
        let (Self { heads, head_size }, pages) = (self, 6);
        let cache =
            rig.filled(U8, &[pages, PAGE_KEYS, 1, head_size + size_of::<f32>()], |random, _| {
                let page = |_| {
                    let keys = draw(random, E4M3, PAGE_KEYS * head_size, &[-2.0, -1.0, 1.0, 3.0]);
                    [keys, draw(random, F32, PAGE_KEYS, &[0.5, 1.0])].concat()
                };
                (0..pages).flat_map(page).collect()
            })?;
        let (table, lengths) =
            (rig.indices(&[2, 3], &[4, 0, 3, 1, 5, 2])?, rig.indices(&[2], &[190, 70])?);
        let q = rig.integers(E4M3, &[2, steps, heads, head_size])?;
        let weights = rig.integers(F32, &[2 * steps, heads])?;
        call(rig, [&q, &weights], IndexerKeys::paged(cache.view(), table.view(), lengths.view()))
    }
}

fn every_source(rig: &mut Rig) -> Result<()> {
    let (shared_bytes, path) =
        (DeviceSpec::named("h100")?.shared_bytes_per_block, KernelPath::Hopper);
    let problems = [
        (64, None, KeySource::Matrix, F32),
        (32, None, KeySource::Matrix, BF16),
        (128, Some(5), KeySource::Words, F32),
        (64, Some(1), KeySource::Boxes(64), F32),
        (64, Some(2), KeySource::Boxes(64), F32),
        (32, None, KeySource::Boxes(16), F32),
    ];
    rig.load(problems.map(|(heads, steps, source, output)| {
        let problem = LogitsProblem { heads, head_size: 128, steps, source, output, path };
        LogitsKernel::new(&problem, shared_bytes)
    }))?;
    rig.load([false, true].map(|is_paged| TopKKernel { is_paged }))
}
