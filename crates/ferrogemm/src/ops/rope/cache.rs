//! The caches that keys and values are appended to.

use super::job::{BlockScales, Part, RopeJob, Slots, Target, TokenHeads};
use crate::op::{Job, Operation, Output};
use crate::ops::attention::caches::{
    self, Axes, CacheFormat, Heads, LATENT_SIZE, ROPE_SIZE, SCALED_VALUES,
};
use crate::ops::indexer::keys::{self, SCALE_BYTES};
use crate::tensor::{Matrices, check};
use crate::{DType, Device, Error, Format, Result, Stream, Tensor, TensorMut};

/// A paged cache to append to, by itself or [after RoPE](crate::Rope::run_and_append).
///
/// Token `i` goes to `slots[i]`, which is `page * page size + offset` as an `i32` or `i64`. A slot
/// outside the cache, such as -1, is padding. One that is named twice gets a mix of its tokens.
///
/// ```
/// use ferrogemm::{KvCache, Stream, Tensor, TensorMut, f16};
///
/// // Two pages of two slots, with one head of 64.
/// let (mut keys, mut values, shape) = ([f16::ZERO; 256], [f16::ZERO; 256], [2, 2, 1, 64]);
/// let new = Tensor::from_slice(&[f16::ONE; 128], &[2, 1, 64])?;
/// let slots = Tensor::from_slice(&[3, -1], &[2])?;
/// KvCache::paged(TensorMut::from_slice(&mut keys, &shape)?, TensorMut::from_slice(&mut values, &shape)?)
///     .append(&Stream::cpu(), slots, new, Some(new))?;
/// assert_eq!([keys[191], keys[192]], [f16::ZERO, f16::ONE]);
/// # Ok::<(), ferrogemm::Error>(())
/// ```
#[derive(Debug)]
#[must_use]
pub struct KvCache<'a> {
    form: Form,
    first: TensorMut<'a>,
    second: Option<TensorMut<'a>>,
    scales: [f32; 2],
    power_of_two: bool,
}

#[derive(Clone, Copy, Debug)]
enum Form {
    Paged(Axes),
    Latent,
    Indexer(Format),
}

/// What a cache makes of new keys and values.
struct Room {
    /// The pages, and the slots of each.
    pages: [usize; 2],
    /// The heads and their size, and their place.
    key: ([usize; 2], Target),
    value: Option<([usize; 2], Target)>,
}

impl<'a> KvCache<'a> {
    /// Of [`PagedAttention`](crate::PagedAttention): both are `[pages, page size, key heads, head
    /// size]` (NHD), in the keys' type or in E4M3.
    pub fn paged(key_cache: TensorMut<'a>, value_cache: TensorMut<'a>) -> Self {
        Self::new(Form::Paged(Axes::RowsFirst(3)), key_cache, Some(value_cache))
    }

    /// The same as `[pages, key heads, page size, head size]` (HND).
    pub fn heads_first(key_cache: TensorMut<'a>, value_cache: TensorMut<'a>) -> Self {
        Self::new(Form::Paged(Axes::HeadsFirst(3)), key_cache, Some(value_cache))
    }

    /// Any cache of [`LatentAttention`](crate::LatentAttention). A token's key is then its 64 RoPE
    /// values, and its value the 512 latent ones.
    pub fn latent(cache: TensorMut<'a>, cache_rope: Option<TensorMut<'a>>) -> Self {
        Self::new(Form::Latent, cache, cache_rope)
    }

    /// Of [`IndexerKeys::paged`](crate::IndexerKeys::paged), which has no values. Keys are quantized
    /// to [`Format::FP8_ROW`], [`Format::MXFP8`] or [`Format::MXFP4`], the last two by
    /// [`ScaleRule::Ceil`](crate::ScaleRule::Ceil).
    pub fn indexer(cache: TensorMut<'a>, format: Format) -> Self {
        Self::new(Form::Indexer(format), cache, None)
    }

    fn new(form: Form, first: TensorMut<'a>, second: Option<TensorMut<'a>>) -> Self {
        Self { form, first, second, scales: [1.0; 2], power_of_two: false }
    }

    /// What attention will multiply the stored keys and values by, so what they are divided by here.
    /// Both are one by default, and equal for a latent cache. An indexer's cache takes none.
    pub fn scales(self, key_scale: f32, value_scale: f32) -> Self {
        Self { scales: [key_scale, value_scale], ..self }
    }

    /// Whether the FP32 scales that a cache holds, in 656 bytes a token or for the indexer, are
    /// rounded up to powers of two. Off by default.
    pub fn power_of_two(self, power_of_two: bool) -> Self {
        Self { power_of_two, ..self }
    }

    /// Stores `key` and `value`, which are `[tokens, heads, size]` or `[tokens, size]`, in one launch.
    pub fn append(
        self,
        stream: &Stream,
        slots: Tensor<'_>,
        key: Tensor<'_>,
        value: Option<Tensor<'_>>,
    ) -> Result<()> {
        Append { cache: self, slots, key, value }.dispatch(stream, [])
    }

    /// Its tensors, under the names that errors give them.
    fn tensors(&self) -> [(&'static str, Option<Tensor<'_>>); 2] {
        let [first, second] = match self.form {
            Form::Paged(_) => ["key_cache", "value_cache"],
            _ => ["cache", "cache_rope"],
        };
        let second = (second, self.second.as_ref().map(TensorMut::as_tensor));
        [(first, Some(self.first.as_tensor())), second]
    }

    fn room(&self, key: &Tensor<'_>, size: usize, device: Device) -> Result<Room> {
        let first = self.first.as_tensor();
        let second = self.second.as_ref().map(TensorMut::as_tensor);
        let [key_scale, value_scale] = self.scales;
        if let Some(scale) = self.scales.iter().find(|scale| !scale.is_normal()) {
            return Err(Error::invalid("cache_scale", "a finite number that is not zero", scale));
        }
        let refuse_scales =
            |expected| Error::invalid("cache_scale", expected, format!("{:?}", self.scales));
        let room = match self.form {
            Form::Paged(axes) => {
                let second = second.expect("a paged cache has values");
                for (name, cache) in [("key_cache", &first), ("value_cache", &second)] {
                    caches::check_cache((name, cache), key, device)?;
                    check::sizes::<4>(name, cache, "[pages, page size, heads, size] or HND's")?;
                }
                check::input("value_cache", &second, device, &[first.dtype()])?;
                let (of_keys, value_size) = (first.shape(), second.shape()[3]);
                check::shape(
                    "value_cache",
                    &second,
                    &[of_keys[0], of_keys[1], of_keys[2], value_size],
                )?;
                let [keys, values] = [&first, &second].map(|cache| Heads::of(cache, axes));
                let [count, heads, page_size] = keys.shape;
                Room {
                    pages: [count, page_size],
                    key: ([heads, of_keys[3]], target(keys, key_scale)),
                    value: Some(([heads, value_size], target(values, value_scale))),
                }
            }
            Form::Latent if key_scale != value_scale => {
                return Err(refuse_scales("one scale for a latent cache"));
            }
            Form::Latent => {
                let key = key.named(key.name_or("key"));
                let (format, latent, rope) =
                    caches::latent_keys(&key, &first, &second, true, device)?;
                let plain = target(latent, value_scale);
                let scales = (format == CacheFormat::ScaledFp8).then(|| BlockScales {
                    address: latent.skipping(LATENT_SIZE).address,
                    dtype: DType::F32,
                    slot_bytes: latent.strides[2],
                    block: SCALED_VALUES,
                    power_of_two: self.power_of_two,
                });
                if scales.is_some() && key_scale != 1.0 {
                    return Err(refuse_scales("none for a cache that holds its own scales"));
                }
                Room {
                    pages: [latent.shape[0], latent.shape[2]],
                    key: ([1, ROPE_SIZE], target(rope, key_scale)),
                    value: Some(([1, LATENT_SIZE], Target { scales, ..plain })),
                }
            }
            Form::Indexer(_) if self.scales != [1.0; 2] => {
                return Err(refuse_scales("none for a cache that holds its own scales"));
            }
            Form::Indexer(format) => self.indexer_room(format, key, size, device)?,
        };
        let holds_scales = [Some(&room.key), room.value.as_ref()]
            .iter()
            .flatten()
            .any(|(_, target)| target.scales.is_some());
        if self.power_of_two && !holds_scales {
            return Err(Error::invalid("power_of_two", "none for a cache without scales", true));
        }
        Ok(room)
    }

    fn indexer_room(
        &self,
        format: Format,
        key: &Tensor<'_>,
        size: usize,
        device: Device,
    ) -> Result<Room> {
        let cache = self.first.as_tensor();
        if ![Format::FP8_ROW, Format::MXFP8, Format::MXFP4].contains(&format) {
            return Err(Error::unsupported("format", "FP8 by row, MXFP8 and MXFP4", format));
        }
        if !keys::HEAD_SIZES.contains(&size) {
            return Err(check::wrong_shape(
                "key",
                format!("a size among {:?}", keys::HEAD_SIZES),
                key,
            ));
        }
        let dtype = format.element();
        check::input("cache", &cache, device, &[DType::U8, dtype])?;
        let value_bytes = size / dtype.values_per_element();
        let pages @ [count, page_size] = keys::check_pages(&cache, value_bytes)?;
        let [_, first_scale] = keys::place_in_page(page_size, value_bytes, 0);
        let batch_stride = if count > 1 { cache.strides()[0] } else { 0 };
        let scales = BlockScales {
            address: cache.address() + first_scale as u64,
            dtype: format.scale(),
            slot_bytes: SCALE_BYTES,
            block: if format == Format::FP8_ROW { size } else { format.block()[1] },
            power_of_two: self.power_of_two,
        };
        let target = Target {
            heads: Matrices { batch_stride, ..Matrices::rows(cache.address(), dtype, 0) },
            slot_bytes: Some(value_bytes),
            inverse_scale: 1.0,
            scales: Some(scales),
        };
        Ok(Room { pages, key: ([1, size], target), value: None })
    }
}

fn target(cache: Heads, scale: f32) -> Target {
    let [page_stride, row_stride, slot_stride] = cache.strides;
    Target {
        heads: Matrices {
            batch_stride: page_stride,
            ..Matrices::rows(cache.address, cache.dtype, row_stride)
        },
        slot_bytes: Some(slot_stride * cache.dtype.size()),
        inverse_scale: scale.recip(),
        scales: None,
    }
}

/// The operation of [`KvCache::append`]. It owns what it writes.
pub(super) struct Append<'a> {
    pub cache: KvCache<'a>,
    pub slots: Tensor<'a>,
    pub key: Tensor<'a>,
    pub value: Option<Tensor<'a>>,
}

impl Append<'_> {
    /// The cache must not overlap the `others` either.
    pub fn job(
        &self,
        others: &[(&'static str, Option<&Tensor<'_>>)],
        device: Device,
    ) -> Result<RopeJob> {
        let Self { cache, slots, key, value } = self;
        let halves = &[DType::BF16, DType::F16];
        let is_indexer = matches!(cache.form, Form::Indexer(_));
        let keys = TokenHeads::checked(
            "key",
            key,
            device,
            if is_indexer { check::FLOATS } else { halves },
        )?;
        let [tokens, _, size] = keys.shape;
        let room = cache.room(key, size, device)?;
        let part = |name, tensor: &Tensor<'_>, ([heads, size], target): ([usize; 2], Target)| {
            let source = TokenHeads::checked(name, tensor, device, &[key.dtype()])?;
            if source.shape != [tokens, heads, size] {
                let expected = format!("shape {:?} for this cache", [tokens, heads, size]);
                return Err(check::wrong_shape(name, expected, tensor));
            }
            Ok(Part::copy(source, target))
        };
        let of_keys = part("key", key, room.key)?;
        let of_values = match (value, room.value) {
            (Some(value), Some(room)) => Some(part("value", value, room)?),
            (None, None) => None,
            (None, Some(_)) => return Err(Error::invalid("value", "a tensor", "none")),
            (Some(_), None) => return Err(Error::invalid("value", "none for an indexer", "one")),
        };
        check::input("slots", slots, device, check::INDICES)?;
        check::shape("slots", slots, &[tokens])?;

        let [(first_name, first), second] = cache.tensors();
        let inputs = [("key", Some(key)), ("value", value.as_ref()), ("slots", Some(slots))];
        for ((name, written), earlier) in [((first_name, first), None), (second, first.as_ref())] {
            let Some(written) = &written else { continue };
            check::output(name, written, device, &[written.dtype()])?;
            for others in [&inputs[..], others, &[(first_name, earlier)]] {
                check::disjoint(name, written, others)?;
            }
        }
        let [pages, page_size] = room.pages;
        let count = pages * page_size;
        if count > check::MAX_AXIS {
            let taken = format!("up to {} slots", check::MAX_AXIS);
            return Err(Error::unsupported(first_name, taken, format!("{count} slots")));
        }
        Ok(RopeJob {
            tokens,
            dtype: key.dtype(),
            parts: [None, Some(of_keys), of_values],
            rotation: None,
            slots: Some(Slots { indices: Matrices::of(slots), page_size: page_size.max(1), count }),
            norm_offset: 0.0,
        })
    }
}

impl Operation<0> for Append<'_> {
    fn outputs(&self) -> Result<[Output; 0]> {
        Ok([])
    }

    fn validate(&self, []: [&Tensor<'_>; 0], device: Device) -> Result<impl Job> {
        self.job(&[], device)
    }
}
