//! Products whose K comes in groups, each with its own output: the weight gradients of experts.

use super::arguments::{Addend, check_disjoint_from_operands};
use super::dispatch::Planned;
use super::job::{Blocks, GemmJob, Grouping, KForm, Product, Split};
use crate::format::{Accepted, Factor, MX_BLOCK, Role, SCALE_BLOCK, scales_per_entry};
use crate::op::{Job, Operation, Output};
use crate::tensor::{Matrices, check};
use crate::{DType, Device, Error, Operand, Result, Stream, Tensor, TensorMut};

/// Which part of K belongs to which group. The tensor holds `i32`s or `i64`s on the stream's device and is
/// read there, so a captured graph follows its changes. Groups are cut off where K ends, so no
/// value can cause an access out of bounds.
#[derive(Clone, Copy, Debug)]
#[non_exhaustive]
pub enum KGroups<'a> {
    /// The first group starts at 0, and each other one at the previous end rounded up.
    Sizes {
        /// `[G]`: each group's length. A negative one counts as zero.
        sizes: Tensor<'a>,
        /// What starts are rounded up to. One means no padding.
        alignment: usize,
    },
    /// `[G + 1]`: group `g` has `offsets[g]..offsets[g + 1]`. An offset counts as at least the
    /// largest before it.
    Offsets(Tensor<'a>),
    /// Groups start as with sizes.
    Ends {
        /// `[G]`: the index after each group's last, clamped like offsets.
        ends: Tensor<'a>,
        /// What starts are rounded up to. One means no padding.
        alignment: usize,
    },
}

/// `out[g] = a[:, K of g] @ b[K of g, :] + c[g]` for every group `g`.
///
/// `a` is `[M, K]`, `b` is `[K, N]` and the output `[G, M, N]`. Both are BF16, both FP16, or both
/// FP8 with scales. Values outside all groups may hold anything, and an empty group's product is
/// zero.
///
/// Either operand may instead be *packed*: a vector of `M * K` or `N * K` values in which the
/// groups' row-major `[M, K_g]` or `[N, K_g]` blocks lie end to end. With an alignment, a block
/// is as wide as its group and the padding after it.
///
/// Each group starts a new block of scales, and a new word if they are packed. So the scales' K axis
/// has `ceil(K_g / block)` of them for each group in turn, or one in all. It may have up to
/// `ceil(K / block) + G` entries. Groups are cut off where it ends.
///
/// A block is 128 values for FP32 scales and 32 for E8M0. A stated format or
/// [`Operand::scale_block`] says otherwise,
/// and is needed for packed scales and for E8M0 under an alignment above 32. The operands must agree
/// in their block and packing. FP32 scales for 128 values need E4M3 on both sides. Those for 32
/// must be powers of two, and any other counts as NaN.
///
/// ```
/// use ferrogemm::{KGroupedGemm, KGroups, Stream, Tensor, TensorMut, bf16};
///
/// let x = [1.0, 2.0, 3.0].map(bf16::from_f32);
/// let x = Tensor::from_slice(&x, &[3, 1])?;
/// let groups = KGroups::Offsets(Tensor::from_slice(&[0, 2, 2, 3], &[4])?);
/// let mut out = [100.0_f32; 3];
/// KGroupedGemm::new(x.t(), x, groups)
///     .accumulate()
///     .run(&Stream::cpu(), TensorMut::from_slice(&mut out, &[3, 1, 1])?)?;
/// assert_eq!(out, [105.0, 100.0, 109.0]);
/// # Ok::<(), ferrogemm::Error>(())
/// ```
#[derive(Clone, Copy, Debug)]
#[must_use]
pub struct KGroupedGemm<'a> {
    a: Operand<'a>,
    b: Operand<'a>,
    groups: KGroups<'a>,
    addend: Addend<'a>,
}

impl<'a> KGroupedGemm<'a> {
    /// One product for each group's part of K.
    pub fn new(a: impl Into<Operand<'a>>, b: impl Into<Operand<'a>>, groups: KGroups<'a>) -> Self {
        Self { a: a.into(), b: b.into(), groups, addend: Addend::None }
    }

    /// Adds a BF16, FP16 or FP32 tensor of the output's shape, in place of [`Self::accumulate`].
    pub fn c(self, c: Tensor<'a>) -> Self {
        Self { addend: Addend::Tensor(c), ..self }
    }

    /// Adds what the output already holds, in place of [`Self::c`].
    pub fn accumulate(self) -> Self {
        Self { addend: Addend::Output, ..self }
    }

    /// Computes into `out`, in BF16, FP16 or FP32.
    pub fn run(&self, stream: &Stream, out: TensorMut<'_>) -> Result<()> {
        self.dispatch(stream, [out])
    }

    /// The groups' form, the name of their tensor, that tensor and their alignment.
    fn description(&self) -> (KForm, &'static str, &Tensor<'a>, usize) {
        match &self.groups {
            KGroups::Sizes { sizes, alignment } => (KForm::Sizes, "sizes", sizes, *alignment),
            KGroups::Offsets(offsets) => (KForm::Offsets, "offsets", offsets, 1),
            KGroups::Ends { ends, alignment } => (KForm::Ends, "ends", ends, *alignment),
        }
    }

    /// The operands, with a packed one seen as if a single group had all of K.
    fn matrices(&self, out: &Tensor<'_>) -> Result<(Operand<'a>, Operand<'a>)> {
        let (a, b) = (self.a.values, self.b.values);
        if a.shape().len() != 1 && b.shape().len() != 1 {
            return Ok((self.a, self.b));
        }
        let [_, m, n] = check::sizes("out", out, "[G, M, N]")?;
        let depth = |values: &Tensor<'_>, len: usize| match *values.shape() {
            [all] => all.checked_div(len),
            [_, k] => Some(k),
            _ => None,
        };
        let k = depth(&a, m).or(depth(&b.t(), n)).unwrap_or(0);
        Ok((
            Operand { values: unpacked("a", a, m, k)?, ..self.a },
            Operand { values: unpacked("b", b.t(), n, k)?.t(), ..self.b },
        ))
    }
}

/// M, N and K.
fn sizes(a: &Operand<'_>, b: &Operand<'_>) -> Result<[usize; 3]> {
    // Their pairs would otherwise look like a wrong K.
    if let Some((name, _)) =
        [("a", a), ("b", b)].iter().find(|side| side.1.values_per_element() > 1)
    {
        return Err(Error::Unsupported(format!("{name}: groups along K take no FP4 or INT4")));
    }
    let (a, b) = (&a.values, &b.values);
    let [m, k] = check::sizes("a", a, "[M, K] or [M * K]")?;
    match *b.shape() {
        [b_k, n] if b_k == k => Ok([m, n, k]),
        _ => Err(check::wrong_shape("b", format!("shape [{k}, N]"), b)),
    }
}

impl Operation<1> for KGroupedGemm<'_> {
    fn outputs(&self) -> Result<[Output; 1]> {
        let (a, b) = (&self.a.values, &self.b.values);
        if a.shape().len() == 1 || b.shape().len() == 1 {
            return Err(Error::invalid("out", "a tensor, since an operand is packed", "None"));
        }
        let ([m, n, _], (form, _, entries, _)) = (sizes(&self.a, &self.b)?, self.description());
        let len = entries.shape().first().copied().unwrap_or(0);
        let count = len.saturating_sub(usize::from(form == KForm::Offsets));
        Ok([Output::new(DType::F32, &[count, m, n])])
    }

    fn validate(&self, [out]: [&Tensor<'_>; 1], device: Device) -> Result<impl Job> {
        self.job(out, device)
    }
}

impl Planned for KGroupedGemm<'_> {
    fn job(&self, out: &Tensor<'_>, device: Device) -> Result<GemmJob> {
        let (form, name, entries, alignment) = self.description();
        check::input(name, entries, device, check::INDICES)?;
        check::alignment("alignment", alignment)?;

        let (a, b) = self.matrices(out)?;
        let [m, n, k] = sizes(&a, &b)?;
        let depth = Depth { k, alignment, most_groups: *entries.shape().first().unwrap_or(&0) };
        let (a_factor, a_blocks) = factor(&a, Role::A, m, depth, device)?;
        check::same_floats("b", &b.values, a.values.dtype())?;
        let (b_factor, b_blocks) = factor(&b, Role::B, n, depth, device)?;
        if a_factor.scales.is_some() != b_factor.scales.is_some() {
            let found = format!("type {} against {}", b.values.dtype(), a.values.dtype());
            return Err(Error::unsupported("b", "two quantized operands or two plain ones", found));
        }
        let [of_a, of_b] = [a_factor, b_factor].map(|factor| Blocks::of(factor.scales));
        if of_a != of_b {
            return Err(Error::unsupported(Role::B.scales, format!("{of_a}, as for a"), of_b));
        }

        check::output("out", out, device, check::FLOATS)?;
        let count = match *out.shape() {
            [count, rows, cols] if (rows, cols) == (m, n) => count,
            _ => return Err(check::wrong_shape("out", format!("shape [G, {m}, {n}]"), out)),
        };
        check::shape(name, entries, &[count + usize::from(form == KForm::Offsets)])?;
        let c = self.addend.validate(out)?;
        check_disjoint_from_operands(out, &a, &b)?;
        check::disjoint("out", out, &[(name, Some(entries))])?;

        let mut product = Product::plain([count, m, n, k], a_factor, b_factor, Matrices::of(out));
        let has_floats = |factor: &Factor| factor.scales.is_some_and(|s| s.dtype() == DType::F32);
        if product.is_mixed()
            && of_a.k == SCALE_BLOCK
            && [a_factor, b_factor].iter().any(has_floats)
        {
            let rule = "groups along K take FP32 scales for 128 values only if both are block FP8";
            return Err(Error::Unsupported(format!("a and b: {rule}")));
        }
        product.c = c.map(Matrices::of);
        let is_packed = [&self.a, &self.b].map(|operand| operand.values.shape().len() == 1);
        for (factor, operand) in [(&mut product.a, &self.a), (&mut product.b, &self.b)] {
            if operand.values.shape().len() == 1 {
                factor.values.col_stride = Matrices::of(&operand.values).col_stride;
            }
        }
        let scale_blocks = a_blocks.min(b_blocks);
        let entries = Matrices::of(entries);
        let split = Split { form, entries, alignment, blocks: of_a, scale_blocks, is_packed };
        Ok(GemmJob { grouping: Grouping::K(split), ..product.job() })
    }
}

/// A vector as a row-major `[len, k]`. Other tensors stay as they are.
fn unpacked<'a>(
    name: &'static str,
    values: Tensor<'a>,
    len: usize,
    k: usize,
) -> Result<Tensor<'a>> {
    let (&[all], &[step]) = (values.shape(), values.strides()) else { return Ok(values) };
    if len.checked_mul(k) != Some(all) {
        return Err(check::wrong_shape(name, format!("{len} rows of {k} packed values"), &values));
    }
    let strides = [step.saturating_mul(k), step];
    // SAFETY: the two views have the same elements.
    unsafe {
        Tensor::from_raw_parts(
            values.address(),
            values.dtype(),
            values.device(),
            &[len, k],
            &strides,
        )
    }
}

/// All of K, and how it can be divided.
#[derive(Clone, Copy)]
struct Depth {
    k: usize,
    alignment: usize,
    most_groups: usize,
}

/// Checks an operand with `len` rows, and says how many blocks along K have scales.
fn factor(
    operand: &Operand<'_>,
    role: Role,
    len: usize,
    Depth { k, alignment, most_groups }: Depth,
    device: Device,
) -> Result<(Factor, usize)> {
    let block = operand.usual_block(role);
    let per_entry = operand.scales.map_or(1, |scales| scales_per_entry(scales.dtype()));
    let entry_k = block * per_entry;
    // Padding that can outlast a block needs no scales.
    let most_padding = (alignment - 1) * most_groups;
    let needs_scales = k - if entry_k.is_multiple_of(alignment) { 0 } else { most_padding.min(k) };
    let entries = operand.scales.and_then(|scales| scales.shape().try_into().ok());
    let entries = entries.map(|shape| role.order(shape)[1]).filter(|&entries: &usize| {
        // More than any groups could use are likely meant for smaller blocks.
        let possible = needs_scales.div_ceil(entry_k)..=k.div_ceil(entry_k) + most_groups;
        (entries != 1 || per_entry > 1) && possible.contains(&entries)
    });
    let scaled_k = match entries {
        Some(entries) if entries != k.div_ceil(entry_k) => entries.saturating_mul(entry_k),
        _ => k,
    };
    let is_stated = operand.scale_block.is_some() || operand.format.is_some();
    let operand = operand.scale_block(operand.scale_block.unwrap_or(block));
    let shape = role.order([len, scaled_k]);
    let factor = Factor::of_shape(&operand, &shape, role, device, Accepted::All)?;
    // No shape shows a word's block size, nor whether padding has scales, as it does from `quantize`.
    if !is_stated && per_entry > 1 {
        return Err(Error::invalid(role.scales, "a stated block size for packed scales", "none"));
    }
    if !is_stated && block == MX_BLOCK && alignment > MX_BLOCK {
        return Err(Error::invalid("alignment", "at most 32 for MXFP8", alignment));
    }
    let blocks = entries.map_or(usize::MAX, |entries| entries * per_entry);
    Ok((factor, blocks.min(check::MAX_AXIS)))
}
