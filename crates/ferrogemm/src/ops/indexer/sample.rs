//! Sample calls of the indexer.

use fastrand::Rng;

use super::job::StoreKind;
use super::logits_kernel::{KeySource, LogitsKernel, LogitsProblem};
use super::mxfp8::Mxfp8Kernel;
use super::top_k_kernel::TopKKernel;
use super::{IndexerKeys, IndexerLogits, IndexerTopK};
use crate::DType::{BF16, E4M3, E8M0, F32, I32, U8};
use crate::device::KernelPath;
use crate::format::PER_WORD;
use crate::sample::{Array, Rig, Sample, draw};
use crate::{DeviceSpec, Operand, PageTable, Result};

const PAGE_KEYS: usize = 64;
/// The most queries that a sequence has in one step of speculative decoding.
const MOST_STEPS: usize = 4;
const USUAL: IndexerLayer = IndexerLayer { heads: 32, head_size: 128 };

pub(crate) const SAMPLES: &[Sample] = &[
    Sample::exact("indexer, ranged keys", |rig| USUAL.ranged(rig, Scaling::Rows, logits)),
    Sample::exact("indexer, paged top k", |rig| USUAL.paged(rig, Scaling::Rows, 1, top_k)),
    Sample::exact("indexer, top k by a CSR table", |rig| USUAL.csr(rig, top_k)),
    Sample::exact("indexer, ranged MXFP8 keys", |rig| USUAL.ranged(rig, Scaling::Blocks, logits)),
    Sample::exact("indexer, paged MXFP8 keys", |rig| USUAL.paged(rig, Scaling::Blocks, 2, logits)),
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

/// Whether a key has one FP32 scale, or keys and heads have a word of E8M0 scales.
#[derive(Clone, Copy, PartialEq)]
enum Scaling {
    Rows,
    Blocks,
}

impl Scaling {
    /// Four bytes for each of `count` vectors.
    fn draw(self, random: &mut Rng, count: usize) -> Vec<u8> {
        match self {
            Self::Rows => draw(random, F32, count, &[0.5, 1.0]),
            Self::Blocks => draw(random, E8M0, count * PER_WORD, &[0.5, 1.0]),
        }
    }

    fn scales(self, rig: &mut Rig, shape: &[usize]) -> Result<Array> {
        let dtype = if self == Self::Rows { F32 } else { I32 };
        rig.filled(dtype, shape, |random, count| self.draw(random, count))
    }
}

/// A call on queries, their weights and keys.
type Call = fn(&mut Rig, Operand<'_>, &Array, IndexerKeys<'_>) -> Result<()>;

fn logits(rig: &mut Rig, q: Operand<'_>, weights: &Array, keys: IndexerKeys<'_>) -> Result<()> {
    rig.run(&IndexerLogits::new(q, weights.view(), keys)).map(drop)
}

fn top_k(rig: &mut Rig, q: Operand<'_>, weights: &Array, keys: IndexerKeys<'_>) -> Result<()> {
    rig.run(&IndexerTopK::new(q, weights.view(), keys).k(40)).map(drop)
}

impl IndexerLayer {
    /// Calls that need all of the layer's kernels. Of a batch's sizes, only its steps change those.
    pub fn call(self, rig: &mut Rig) -> Result<()> {
        [logits, top_k].into_iter().try_for_each(|call: Call| {
            self.ranged(rig, Scaling::Rows, call)?;
            (1..=MOST_STEPS).try_for_each(|steps| self.paged(rig, Scaling::Rows, steps, call))
        })
    }

    /// Makes the call with queries that have these leading axes.
    fn query(
        self,
        rig: &mut Rig,
        scaling: Scaling,
        rows: &[usize],
        keys: IndexerKeys<'_>,
        call: Call,
    ) -> Result<()> {
        let heads = [rows, &[self.heads]].concat();
        let q = rig.integers(E4M3, &[&heads[..], &[self.head_size]].concat())?;
        let weights = rig.integers(F32, &[rows.iter().product(), self.heads])?;
        if scaling == Scaling::Rows {
            return call(rig, q.view().into(), &weights, keys);
        }
        let words = scaling.scales(rig, &heads)?;
        call(rig, Operand::scaled(q.view(), words.view()), &weights, keys)
    }

    fn ranged(self, rig: &mut Rig, scaling: Scaling, call: Call) -> Result<()> {
        let (rows, keys) = (5, 300);
        let (values, scales) =
            (rig.integers(E4M3, &[keys, self.head_size])?, scaling.scales(rig, &[keys])?);
        let starts = rig.indices(&[rows], &[0, 17, 40, 0, 299])?;
        let ends = rig.indices(&[rows], &[300, 200, 40, 65, 300])?;
        let keys = IndexerKeys::ranged(values.view(), scales.view(), starts.view(), ends.view());
        self.query(rig, scaling, &[rows], keys, call)
    }

    fn cache(self, rig: &mut Rig, scaling: Scaling) -> Result<Array> {
        let (head_size, pages) = (self.head_size, 6);
        rig.filled(U8, &[pages, PAGE_KEYS, 1, head_size + size_of::<f32>()], |random, _| {
            let page = |_| {
                let keys = draw(random, E4M3, PAGE_KEYS * head_size, &[-2.0, -1.0, 1.0, 3.0]);
                [keys, scaling.draw(random, PAGE_KEYS)].concat()
            };
            (0..pages).flat_map(page).collect()
        })
    }

    fn csr(self, rig: &mut Rig, call: Call) -> Result<()> {
        let (cache, offsets) = (self.cache(rig, Scaling::Rows)?, rig.indices(&[3], &[0, 3, 5])?);
        let (pages, last) = (rig.indices(&[5], &[4, 0, 3, 1, 5])?, rig.indices(&[2], &[62, 6])?);
        let table = PageTable::csr(offsets.view(), pages.view(), Some(last.view()));
        self.query(
            rig,
            Scaling::Rows,
            &[2, 1],
            IndexerKeys::from_page_table(cache.view(), table),
            call,
        )
    }

    fn paged(self, rig: &mut Rig, scaling: Scaling, steps: usize, call: Call) -> Result<()> {
        let cache = self.cache(rig, scaling)?;
        let (table, lengths) =
            (rig.indices(&[2, 3], &[4, 0, 3, 1, 5, 2])?, rig.indices(&[2], &[190, 70])?);
        let keys = IndexerKeys::paged(cache.view(), table.view(), lengths.view());
        self.query(rig, scaling, &[2, steps], keys, call)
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
        let problem =
            LogitsProblem { heads, head_size: 128, steps, source, is_csr: false, output, path };
        LogitsKernel::new(&problem, shared_bytes)
    }))?;
    let stores = [StoreKind::Ranged, StoreKind::Paged];
    let strided = |store| Mxfp8Kernel { head_size: 128, store, has_vectors: false, output: BF16 };
    rig.load(stores.map(strided))?;
    rig.load(stores.map(|store| Mxfp8Kernel { has_vectors: true, ..strided(store) }))?;
    rig.load(stores.map(|store| TopKKernel { store }))
}
