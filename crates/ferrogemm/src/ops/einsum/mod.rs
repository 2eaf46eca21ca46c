//! Products whose axes are named by an expression.

mod expression;
mod job;
pub(crate) mod sample;

use expression::{Axes, Expression};
use job::Contraction;

use crate::format::{Accepted, Factor, Misfit, Role, SCALE_BLOCK, scales_per_entry};
use crate::op::{Job, Operation, Output};
use crate::ops::gemm::{Addend, Product, check_disjoint_from_operands, usual_output_type};
use crate::tensor::{Matrices, check};
use crate::{Device, Error, Operand, Result, Stream, Tensor, TensorMut};

/// `out = einsum(expr, a, b) + c`, summed in FP32 and rounded once.
///
/// The expression is a product of two matrices with at most one more axis, which both operands
/// have, and which the output keeps (`bhr,hdr->bhd`) or sums over (`bmk,bnk->mn`). Types, strides
/// and scales are as for [`Gemm`](crate::Gemm); scales have their axes in their values' order.
/// A stated format's block is that of the two matrix axes, in their own order.
/// Of two summed axes, K is the one that the scales are blocked along, or else the last in `a`. Along
/// the other the scales have an entry for each index, or one in all.
///
/// ```
/// use ferrogemm::{Einsum, Stream, Tensor, TensorMut, bf16};
///
/// let a = [1.0, 2.0, 3.0, 4.0].map(bf16::from_f32);
/// let a = Tensor::from_slice(&a, &[2, 2, 1])?;
/// let mut out = [0.0_f32; 4];
/// Einsum::new("bmk,bnk->mn", a, a)?.run(&Stream::cpu(), TensorMut::from_slice(&mut out, &[2, 2])?)?;
/// assert_eq!(out, [10.0, 14.0, 14.0, 20.0]);
/// # Ok::<(), ferrogemm::Error>(())
/// ```
#[derive(Clone, Copy, Debug)]
#[must_use]
pub struct Einsum<'a> {
    expression: Expression,
    a: Operand<'a>,
    b: Operand<'a>,
    addend: Addend<'a>,
    /// Batch, M, N and K.
    sizes: [usize; 4],
    out_shape: [usize; 3],
}

impl<'a> Einsum<'a> {
    /// Reads the expression, and checks the operands' shapes against it.
    pub fn new(expr: &str, a: impl Into<Operand<'a>>, b: impl Into<Operand<'a>>) -> Result<Self> {
        let (expression, a, b) = (Expression::parse(expr)?, a.into(), b.into());
        let sizes = |name, values: &Tensor<'_>, axes: Axes| {
            if values.shape().len() != axes.rank() {
                let expected = format!("{} axes for {expr:?}", axes.rank());
                return Err(check::wrong_shape(name, expected, values));
            }
            Ok(axes.gather(values.shape(), 1))
        };
        sizes("a", &a.values, expression.a)?;
        let [_, n, _] = sizes("b", &b.values, expression.b)?;
        let expression = following_scales(expression, &a, &b)?;
        let [batch, m, k] = expression.a.gather(a.values.shape(), 1);
        let k = k.saturating_mul(a.values_per_element());
        let b_shape = expression.b.scatter([batch, n, b.stored_depth(k, "a", &a.values)?]);
        check::shape("b", &b.values, &b_shape[..expression.b.rank()])?;
        let out_shape = expression.out.scatter([batch, m, n]);
        Ok(Self { expression, a, b, addend: Addend::None, sizes: [batch, m, n, k], out_shape })
    }

    /// Adds a BF16, FP16 or FP32 tensor of the output's shape, in place of [`Einsum::accumulate`].
    pub fn c(self, c: Tensor<'a>) -> Self {
        Self { addend: Addend::Tensor(c), ..self }
    }

    /// Adds what the output already holds, in place of [`Einsum::c`].
    pub fn accumulate(self) -> Self {
        Self { addend: Addend::Output, ..self }
    }

    /// The shape that the output must have.
    pub fn output_shape(&self) -> &[usize] {
        &self.out_shape[..self.expression.out.rank()]
    }

    /// Which axes of `a` are M and K, and which of `b` are N and K.
    #[doc(hidden)]
    pub fn matrix_axes(&self) -> [[usize; 2]; 2] {
        [self.expression.a.matrix, self.expression.b.matrix]
    }

    /// Computes into `out`, in BF16, FP16 or FP32.
    pub fn run(&self, stream: &Stream, out: TensorMut<'_>) -> Result<()> {
        self.dispatch(stream, [out])
    }
}

impl Operation<1> for Einsum<'_> {
    fn outputs(&self) -> Result<[Output; 1]> {
        Ok([Output::new(usual_output_type(&self.a), self.output_shape())])
    }

    fn validate(&self, [out]: [&Tensor<'_>; 1], device: Device) -> Result<impl Job> {
        let (sums_batch, b_role) =
            (self.expression.sums_batch(), Role { k_is_last: true, ..Role::B });
        let a = factor(&self.a, self.expression.a, sums_batch, Role::A, device)?;
        check::same_floats("b", &self.b.values, a.values.dtype)?;
        let b = factor(&self.b, self.expression.b, sums_batch, b_role, device)?;
        a.check_meets(&b)?;
        check::output("out", out, device, check::FLOATS)?;
        check::shape("out", out, self.output_shape())?;
        let c = self.addend.validate(out)?;
        check_disjoint_from_operands(out, &self.a, &self.b)?;
        let stack = |tensor: &Tensor<'_>| {
            as_stack(tensor, self.expression.out).map(|stack| Matrices::of(&stack))
        };
        let c = c.map(stack).transpose()?;
        let product = Product { c, ..Product::plain(self.sizes, a, b, stack(out)?) };
        Ok(Contraction { product, sums_batch: sums_batch && product.batch != 1 })
    }
}

/// How an operand's scales cover its batch, from worst to best.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
enum BatchScales {
    Blocked,
    Shared,
    /// An entry for each index, a scalar, or no scales.
    Whole,
}

impl BatchScales {
    fn of(operand: &Operand<'_>, axes: Axes) -> Self {
        let batch = |tensor: Tensor<'_>| axes.gather(tensor.shape(), 1)[0];
        let has_axes = |scales: &Tensor<'_>| {
            scales.shape().len() == axes.rank() && scales.shape().iter().any(|&size| size != 1)
        };
        match operand.scales.filter(has_axes).map(batch) {
            Some(entries) if entries == batch(operand.values) => Self::Whole,
            Some(1) => Self::Shared,
            Some(_) => Self::Blocked,
            None => Self::Whole,
        }
    }
}

/// The expression, with a K along which both operands' scales can be blocked.
fn following_scales(usual: Expression, a: &Operand<'_>, b: &Operand<'_>) -> Result<Expression> {
    use BatchScales::{Blocked, Whole};
    let Some(other) = usual.with_other_k() else { return Ok(usual) };
    let cover = |axes: Expression| [BatchScales::of(a, axes.a), BatchScales::of(b, axes.b)];
    match (cover(usual), cover(other)) {
        ([Blocked, Whole], [Whole, Blocked]) | ([Whole, Blocked], [Blocked, Whole]) => {
            let found = "blocks along another summed axis than a's";
            Err(Error::unsupported(Role::B.scales, "blocks along the same one", found))
        }
        (of_usual, of_other) if of_other.iter().min() > of_usual.iter().min() => Ok(other),
        _ => Ok(usual),
    }
}

/// The same elements as `[batch, rows, cols]`.
fn as_stack<'t>(tensor: &Tensor<'t>, axes: Axes) -> Result<Tensor<'t>> {
    let (shape, strides) = (axes.gather(tensor.shape(), 1), axes.gather(tensor.strides(), 0));
    // SAFETY: only the order of the axes changes.
    unsafe {
        Tensor::from_raw_parts(tensor.address(), tensor.dtype(), tensor.device(), &shape, &strides)
    }
}

/// A stack of one matrix as a `batch` of it.
fn repeated<'t>(stack: &Tensor<'t>, batch: usize) -> Result<Tensor<'t>> {
    let (shape, strides) = (stack.shape(), stack.strides());
    let (shape, strides) = ([batch, shape[1], shape[2]], [0, strides[1], strides[2]]);
    // SAFETY: the view reaches the same elements.
    unsafe {
        Tensor::from_raw_parts(stack.address(), stack.dtype(), stack.device(), &shape, &strides)
    }
}

/// Checks an operand, and describes its faults in the caller's order of axes.
fn factor(
    operand: &Operand<'_>,
    axes: Axes,
    sums_batch: bool,
    role: Role,
    device: Device,
) -> Result<Factor> {
    check::input(role.values, &operand.values, device, Factor::VALUE_TYPES)?;
    // A format follows the tensor's own order of the two matrix axes.
    let own_role = Role { k_is_last: axes.matrix[0] < axes.matrix[1], ..role };
    let format = operand.format.map(|format| own_role.orient_format(format));
    let stack = Operand { values: as_stack(&operand.values, axes)?, format, ..*operand };
    let Some(own) = operand.scales.filter(|_| stack.values.dtype().size() == 1) else {
        return Factor::new(&stack, role, device, Accepted::All);
    };
    check::input(role.scales, &own, device, Factor::scale_types(stack.element()))?;
    let misshapen = || -> Error {
        let [batch, rows, k] = axes.gather(operand.values.shape(), 1);
        let entries = (k * operand.values_per_element())
            .div_ceil(operand.usual_block(own_role) * scales_per_entry(own.dtype()));
        let describe = |rows| axes.scatter([batch, rows, entries]);
        let expected = format!(
            "shape {:?}, {:?} or a scalar",
            &describe(rows)[..axes.rank()],
            &describe(rows.div_ceil(SCALE_BLOCK))[..axes.rank()],
        );
        check::wrong_shape(role.scales, expected, &own)
    };
    let scales = match own.shape() {
        _ if sums_batch && BatchScales::of(operand, axes) == BatchScales::Shared => {
            repeated(&as_stack(&own, axes)?, stack.values.shape()[0])?
        }
        shape if shape.len() == axes.rank() => as_stack(&own, axes)?,
        [] | [1] => own,
        _ => return Err(misshapen()),
    };
    let zero_points = match operand.zero_points {
        Some(bytes) if bytes.shape().len() == axes.rank() => Some(as_stack(&bytes, axes)?),
        other => other,
    };
    let stack = Operand { scales: Some(scales), zero_points, ..stack };
    Factor::of_shape(&stack, stack.values.shape(), role, device, Accepted::All).map_err(|misfit| {
        match misfit {
            Misfit::ScaleShape(_) if format.is_none() => misshapen(),
            other => other.into(),
        }
    })
}
