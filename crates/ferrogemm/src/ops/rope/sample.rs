//! Sample calls of RoPE and appends.

use super::cache::Append;
use super::{KvCache, Rope};
use crate::DType::{BF16, F16, F32, U8};
use crate::ops::attention::caches::{LATENT_SIZE, ROPE_SIZE, SCALED_BYTES};
use crate::ops::indexer::keys::SCALE_BYTES;
use crate::sample::{Rig, Sample};
use crate::{Format, Result};

const POSITIONS: &[i32] = &[4, 0, 2];
/// The second token is padding.
const SLOTS: &[i32] = &[5, -1, 2];

pub(crate) const SAMPLES: &[Sample] = &[
    Sample::within(1e-2, "rope, norms and append", normed_gqa),
    Sample::within(2e-3, "rope, ragged", ragged),
    Sample::exact("rope, append of 656 bytes", scaled_latent),
    Sample::exact("append, indexer", indexer),
];

fn normed_gqa(rig: &mut Rig) -> Result<()> {
    let (query, key) = (rig.reals(BF16, &[3, 7, 128])?, rig.reals(BF16, &[3, 2, 128])?);
    let (table, positions) = (rig.reals(F32, &[5, 128])?, rig.indices(&[3], POSITIONS)?);
    let (weight, slots) = (rig.reals(BF16, &[128])?, rig.indices(&[3], SLOTS)?);
    let (mut keys, mut values) =
        (rig.integers(BF16, &[2, 4, 2, 128])?, rig.integers(BF16, &[2, 4, 2, 128])?);
    let rope = Rope::new(query.view(), key.view(), table.view(), positions.view())
        .query_norm(weight.view(), 1e-6)
        .key_norm(weight.view(), 1e-6);
    let cache = KvCache::paged(keys.view_mut(), values.view_mut());
    rig.run(&rope.appending(cache, slots.view(), Some(key.view())))?;
    rig.keep(&keys).and_then(|()| rig.keep(&values))
}

fn ragged(rig: &mut Rig) -> Result<()> {
    let (query, key) = (rig.reals(F16, &[3, 5, 77])?, rig.reals(F16, &[3, 77])?);
    let (table, positions) = (rig.reals(F16, &[5, 42])?, rig.indices(&[3], POSITIONS)?);
    rig.run(&Rope::new(query.view(), key.view(), table.view(), positions.view())).map(drop)
}

fn scaled_latent(rig: &mut Rig) -> Result<()> {
    let (query, key) = (rig.integers(BF16, &[3, 3, 192])?, rig.integers(BF16, &[3, ROPE_SIZE])?);
    let (table, positions) = (rig.integers(F32, &[5, ROPE_SIZE])?, rig.indices(&[3], POSITIONS)?);
    let (latent, slots) = (rig.reals(BF16, &[3, LATENT_SIZE])?, rig.indices(&[3], SLOTS)?);
    let mut bytes = rig.integers(U8, &[2, 4, SCALED_BYTES])?;
    let rope = Rope::new(query.view(), key.view(), table.view(), positions.view());
    let (rope, cache) =
        (rope.interleaved(true).rotate_last(true), KvCache::latent(bytes.view_mut(), None));
    rig.run(&rope.appending(cache, slots.view(), Some(latent.view())))?;
    rig.keep(&bytes)
}

fn indexer(rig: &mut Rig) -> Result<()> {
    let (key, slots) = (rig.reals(BF16, &[3, 128])?, rig.indices(&[3], SLOTS)?);
    let mut bytes = rig.integers(U8, &[2, 4, 1, 128 + SCALE_BYTES])?;
    let cache = KvCache::indexer(bytes.view_mut(), Format::FP8_ROW);
    rig.run(&Append { cache, slots: slots.view(), key: key.view(), value: None })?;
    rig.keep(&bytes)
}
