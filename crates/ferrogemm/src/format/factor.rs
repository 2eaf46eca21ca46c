//! The form that validation reduces an operand to.

use super::scales::Misfit;
use super::{Format, Operand, Scales, int4};
use crate::tensor::{Matrices, check};
use crate::{DType, Device, Error, Result};

/// A validated operand. Its rows run along M or N and its columns along K, for either factor.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct Factor {
    /// Never raw bytes.
    pub values: Matrices,
    /// Present exactly when the values are FP8, FP4 or INT4.
    pub scales: Option<Scales>,
}

/// Which factor an operand is: what messages call it, and where its K axis lies.
#[derive(Clone, Copy)]
pub(crate) struct Role {
    pub values: &'static str,
    pub scales: &'static str,
    pub k_is_last: bool,
}

impl Role {
    pub const A: Self = Self { values: "a", scales: "a's scales", k_is_last: true };
    pub const B: Self = Self { values: "b", scales: "b's scales", k_is_last: false };
    pub const ALONE: Self = Self { values: "values", scales: "scales", k_is_last: true };

    pub fn orient(self, matrices: Matrices) -> Matrices {
        if self.k_is_last { matrices } else { matrices.transposed() }
    }

    pub fn orient_format(self, format: Format) -> Format {
        if self.k_is_last { format } else { format.t() }
    }

    /// Swaps between a shape's own order and (rows, K).
    pub fn order<T>(self, [first, second]: [T; 2]) -> [T; 2] {
        if self.k_is_last { [first, second] } else { [second, first] }
    }
}

/// The formats that an operation takes. An operand in any other is unsupported.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum Accepted {
    /// BF16, FP16, and E4M3 with FP32 scales for each 128 of K.
    BlockFp8,
    All,
}

impl Factor {
    /// The types of values.
    pub const VALUE_TYPES: &[DType] =
        &[DType::E4M3, DType::BF16, DType::F16, DType::E5M2, DType::U8, DType::E2M1x2, DType::I4x2];

    /// The types of scales for such elements.
    pub fn scale_types(element: DType) -> &'static [DType] {
        use DType::{E2M1x2, E4M3, E8M0, F32, I32, U8};
        match element {
            E2M1x2 => &[F32, E8M0, U8, I32, E4M3],
            DType::I4x2 => int4::SCALE_TYPES,
            _ => &[F32, E8M0, U8, I32],
        }
    }

    pub fn plain(values: Matrices) -> Self {
        Self { values, scales: None }
    }

    /// Checks an operand whose values are known to have two or three axes.
    #[inline(always)]
    pub fn new(
        operand: &Operand<'_>,
        role: Role,
        device: Device,
        accepted: Accepted,
    ) -> Result<Self> {
        Ok(Self::of_shape(operand, operand.values.shape(), role, device, accepted)?)
    }

    /// Both factors of a product in any formats. A plain `b` needs an `a` of its own type.
    #[inline(always)]
    pub fn pair(a: &Operand<'_>, b: &Operand<'_>, device: Device) -> Result<[Self; 2]> {
        let a_factor = Self::new(a, Role::A, device, Accepted::All)?;
        if a.scales.is_none() && b.scales.is_none() && b.format.is_none() {
            check::input("b", &b.values, device, &[a.values.dtype()])?;
        }
        let b_factor = Self::new(b, Role::B, device, Accepted::All)?;
        a_factor.check_meets(&b_factor)?;
        Ok([a_factor, b_factor])
    }

    /// Some kernel multiplies this factor by `b`.
    pub fn check_meets(&self, b: &Self) -> Result<()> {
        if self.scales.is_some() && b.scales.is_none() {
            let found = format!("type {}", b.values.dtype);
            return Err(Error::unsupported("b", "quantized values, since a has those", found));
        }
        match self.scales {
            Some(scales) if self.is_int4() || b.is_int4() => {
                Err(Error::unsupported("a", "BF16 or FP16 by INT4 weights", scales.format))
            }
            _ => Ok(()),
        }
    }

    pub fn is_int4(&self) -> bool {
        self.values.dtype == DType::I4x2
    }

    /// The type that a product with `a` rounds these weights to, on every device and route. INT4
    /// under activations of its scales' type is rounded as dequantizing does it.
    pub fn rounding_under(&self, a: &Self) -> Option<DType> {
        self.scales
            .map(|scales| scales.dtype())
            .filter(|&of| self.is_int4() && of == a.values.dtype)
    }

    /// As [`Factor::new`], where the scales must suit values of this shape.
    pub fn of_shape(
        operand: &Operand<'_>,
        shape: &[usize],
        role: Role,
        device: Device,
        accepted: Accepted,
    ) -> std::result::Result<Self, Misfit> {
        check::input(role.values, &operand.values, device, Self::VALUE_TYPES)?;
        operand.check_stated_types(role)?;
        let (stored, element) = (operand.values.dtype(), operand.element());
        if shape[shape.len() - role.order([2, 1])[1]] > check::MAX_AXIS / 2
            && element.values_per_element() > 1
        {
            let expected = format!("a K of at most {}", check::MAX_AXIS);
            return Err(check::wrong_shape(role.values, expected, &operand.values).into());
        }
        let scales = match (&operand.scales, element.size() == 1) {
            (Some(scales), true) => Some(Scales::new(operand, scales, shape, role, device)?),
            (None, false) => None,
            (None, true) => {
                let expected = format!("scales for {stored} values");
                return Err(Error::invalid(role.scales, expected, "none").into());
            }
            (Some(_), false) => {
                let expected = format!("none for {stored} values");
                return Err(Error::invalid(role.scales, expected, "a tensor").into());
            }
        };
        if scales.as_ref().is_none_or(|scales| scales.of_tensor.is_none()) {
            operand.refuse_tensor_scale()?;
        }
        let values = Matrices { dtype: element, ..role.orient(Matrices::of(&operand.values)) };
        if accepted == Accepted::BlockFp8
            && let Some(scales) = scales.as_ref().filter(|scales| !scales.are_block_fp8())
        {
            let (taken, found) = ("block FP8", role.orient_format(scales.format));
            return Err(Error::unsupported(role.values, taken, found).into());
        }
        Ok(Self { values, scales })
    }

    /// Checks a quantized operand outside any product, whose own blocks say where K lies. Also
    /// returns that role, and the batch, rows and K.
    pub fn alone(operand: &Operand<'_>, device: Device) -> Result<(Self, Role, [usize; 3])> {
        let values = &operand.values;
        let quantized = &[DType::E4M3, DType::E5M2, DType::U8, DType::E2M1x2, DType::I4x2];
        check::input("values", values, device, quantized)?;
        let shape @ [batch, rows, cols] = check::matrix_stack("values", values)?;
        operand.check_stated_types(Role::ALONE)?;
        if let Some(scales) = Scales::fp8_along_either_axis(operand, device)? {
            operand.refuse_tensor_scale()?;
            let factor = Self { values: Matrices::of(values), scales: Some(scales) };
            return Ok((factor, Role::ALONE, shape));
        }
        let role = operand.own_role();
        let factor = Self::new(operand, role, device, Accepted::All)?;
        let [lines, len] = role.order([rows, cols]);
        Ok((factor, role, [batch, lines, len * operand.values_per_element()]))
    }

    /// Whether [`Accepted::BlockFp8`] takes it.
    pub fn is_plain_or_block_fp8(&self) -> bool {
        self.scales.as_ref().is_none_or(Scales::are_block_fp8)
    }

    /// `len` entries of the batch, from `first` on.
    pub fn entries(self, first: usize, len: usize) -> Self {
        let part = |stack: Matrices| stack.window([first, 0, 0], [len, usize::MAX, usize::MAX]);
        let scales = self.scales.map(|scales| Scales {
            of_tensor: scales.of_tensor.map(part),
            ..scales.of_blocks(part)
        });
        Self { values: part(self.values), scales }
    }
}
