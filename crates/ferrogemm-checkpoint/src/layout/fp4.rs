//! MXFP4 and NVFP4. Every writer packs the values as we do, so they differ in names and scales.

use ferrogemm::{E4M3, Format};

use super::{Layout, Pool, Quantization};
use crate::Result;
use crate::dtype::Dtype;
use crate::stored::{NOT_FINITE, Stored};
use crate::weight::Scaling;

/// The bytes of one block of MXFP4, which gpt-oss gives an axis of their own.
const BLOCK_BYTES: usize = Format::MXFP4.block()[1] / 2;

#[derive(Clone, Debug)]
pub(crate) struct Fp4 {
    scales: Stored,
    /// NVFP4 has one, and MXFP4 none.
    tensor_scale: Option<TensorScale>,
}

#[derive(Clone, Debug)]
struct TensorScale {
    stored: Stored,
    divides: bool,
    matrices: usize,
}

pub(super) fn find(pool: &Pool, values: &Stored) -> Result<Option<Quantization>> {
    let name = &*values.name;
    let blocks_of = name.strip_suffix("blocks").and_then(|stem| stem.strip_suffix(['_', '.']));
    let (weight, value_shape, scales) = if ![Dtype::U8, Dtype::I8, Dtype::FP4_PAIR]
        .contains(&values.dtype)
    {
        return Ok(None);
    } else if let (Some(weight), [rows @ .., blocks, BLOCK_BYTES]) = (blocks_of, &*values.shape) {
        let scales = format!("{}scales", &name[..=weight.len()]);
        (weight, [rows, &[blocks * BLOCK_BYTES]].concat(), pool.partner(values, "scales", &scales)?)
    } else if blocks_of.is_some() && pool.is_strict {
        return Err(values.misshapen(format!("shape [.., N, K / 32, {BLOCK_BYTES}]")));
    } else if let Some(weight) = name.strip_suffix("_packed") {
        (weight, values.shape.clone(), pool.scales_of(values, weight)?)
    } else if pool.expects_scales(values) {
        (name, values.shape.clone(), pool.scales_of(values, name)?)
    } else {
        return Ok(None);
    };
    let Some((batch, &[rows, pairs])) = value_shape.split_last_chunk().filter(|_| values.len() > 0)
    else {
        return Err(values.misshapen("a matrix"));
    };
    let (format, tensor_scale) = match scales.dtype {
        Dtype::E4M3 => {
            (Format::NVFP4, Some(TensorScale::find(pool, values, weight, scales, batch)?))
        }
        // Floats beside bytes would as well fit INT8, which no declared scheme of ours has.
        dtype if dtype.is_exponent() || (dtype.is_wide_float() && pool.scheme.is_declared) => {
            (Format::MXFP4, None)
        }
        _ => return Err(scales.mistyped("F8_E8M0, U8 or F8_E4M3, for FP4 values")),
    };
    scales.expect_shape(&[batch, &format.scale_shape(rows, 2 * pairs)].concat())?;
    let layout = Layout::Fp4(Fp4 { scales: scales.clone(), tensor_scale });
    Ok(Some(Quantization { name: weight.into(), value_shape, format, layout }))
}

impl Fp4 {
    pub fn companions(&self) -> Vec<&Stored> {
        [&self.scales].into_iter().chain(self.tensor_scale.iter().map(|it| &it.stored)).collect()
    }

    pub fn read_scaling(&self) -> Result<Scaling> {
        let scales = match self.scales.dtype.size {
            1 => self.scales.read_all()?,
            _ => self.read_exponents()?,
        };
        let has_nan = match self.scales.dtype {
            Dtype::E4M3 => scales.iter().any(|&bits| bits & 0x7f > E4M3::MAX.to_bits()),
            _ => scales.contains(&u8::MAX),
        };
        if has_nan {
            return Err(self.scales.error(NOT_FINITE));
        }
        let tensor_scale = self.tensor_scale.as_ref().map(TensorScale::read).transpose()?;
        Ok(Scaling { scales, tensor_scale, zero_points: None })
    }

    /// transformers may save E8M0 scales as floats.
    fn read_exponents(&self) -> Result<Vec<u8>> {
        let numbers = self.scales.read_finite()?;
        let exponents = Vec::from_iter(numbers.iter().map(|scale| (scale.to_bits() >> 23) as u8));
        if Dtype::E8M0.decode(&exponents) != numbers {
            return Err(self.scales.error("expected powers of two, as the scales of MXFP4"));
        }
        Ok(exponents)
    }
}

impl TensorScale {
    fn find(
        pool: &Pool,
        values: &Stored,
        weight: &str,
        scales: &Stored,
        batch: &[usize],
    ) -> Result<Self> {
        // compressed-tensors renames the values and divides. ModelOpt does neither.
        let divides = values.name.ends_with("_packed");
        let name = match divides {
            true => format!("{weight}_global_scale"),
            false => format!("{}_2", scales.name),
        };
        let stored = pool.partner(values, "second scales", &name)?.clone();
        let matrices = batch.iter().product();
        if !stored.dtype.is_wide_float() {
            Err(stored.mistyped("F32, BF16 or F16"))
        } else if stored.len() == 1 || (stored.len() == matrices && stored.shape.starts_with(batch))
        {
            Ok(Self { stored, divides, matrices })
        } else {
            Err(stored.misshapen("one number in all or for each matrix"))
        }
    }

    fn read(&self) -> Result<Vec<f32>> {
        let mut factors = self.stored.read_finite()?;
        if self.divides {
            factors.iter_mut().for_each(|factor| *factor = factor.recip());
        }
        if factors.iter().any(|factor| factor.is_infinite()) {
            return Err(self.stored.error("it is too small to divide by"));
        }
        Ok(factors.into_iter().cycle().take(self.matrices).collect())
    }
}
