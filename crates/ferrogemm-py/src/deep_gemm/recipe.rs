//! DeepGEMM's recipes, which state the blocks that the library reads from the scales' shapes.

use ferrogemm::{DType, Operand, Tensor};
use pyo3::prelude::*;

use crate::call::{Names, Object};
use crate::error::{Failure, Result};

/// A call's `recipe`, `recipe_a` and `recipe_b`.
pub type Recipes<'py> = (Option<Object<'py>>, Option<Object<'py>>, Option<Object<'py>>);

/// The values that share one scale: `rows` along M or N, by `k` along K.
#[derive(Clone, Copy)]
pub struct Recipe {
    rows: usize,
    k: usize,
}

impl Recipe {
    /// Checks operands whose rows and K are their last two axes, and tells them their blocks.
    pub fn apply(
        (recipe, recipe_a, recipe_b): &Recipes<'_>,
        [a, b]: [&mut Operand<'_>; 2],
        k_is_last: (bool, bool),
    ) -> Result<()> {
        let axes = [last_axes(a, k_is_last.0), last_axes(b, k_is_last.1)];
        Self::apply_along([recipe, recipe_a, recipe_b].map(Option::as_ref), [a, b], axes)
    }

    /// The same, where each operand's rows and K are these two of its axes.
    pub fn apply_along(
        recipes: [Option<&Object<'_>>; 3],
        [a, b]: [&mut Operand<'_>; 2],
        [a_axes, b_axes]: [[usize; 2]; 2],
    ) -> Result<()> {
        let [for_a, for_b] =
            Self::read(recipes, [if has_packed_scales(b) { 1 } else { 128 }, 128])?;
        for (recipe, names, operand, axes) in
            [(for_a, Names::A, a, a_axes), (for_b, Names::B, b, b_axes)]
        {
            recipe.as_packed_for(operand, axes).check_shape(names, operand, axes)?;
            if has_packed_scales(operand) {
                *operand = operand.scale_block(recipe.k);
            }
        }
        Ok(())
    }

    /// For groups along K, which decide the scales' shape.
    pub fn apply_to_groups(recipe: &Object<'_>, [a, b]: [&mut Operand<'_>; 2]) -> Result<()> {
        let [Self { k, .. }, _] = Self::read([Some(recipe), None, None], [1, 128])?;
        for (names, operand) in [(Names::A, a), (Names::B, b)] {
            scales_of(names, operand)?;
            *operand = operand.scale_block(k);
        }
        Ok(())
    }

    /// The blocks of `a` and `b`, from `recipe` or else from `recipe_a` and `recipe_b`.
    fn read(
        [recipe, recipe_a, recipe_b]: [Option<&Object<'_>>; 3],
        default_for_b: [usize; 2],
    ) -> Result<[Self; 2]> {
        let blocks = match (recipe, recipe_a, recipe_b) {
            (None, None, None) => [[1, 128], default_for_b],
            (Some(recipe), None, None) => {
                let [m, n, k] = sizes("recipe", recipe)?;
                [[m, k], [n, k]]
            }
            (None, Some(a), Some(b)) => [sizes("recipe_a", a)?, sizes("recipe_b", b)?],
            _ => {
                let expected = "either recipe, or both recipe_a and recipe_b";
                return Err(Failure::invalid("recipe", expected, "a mixture"));
            }
        };
        match blocks.iter().find(|block| !matches!(block, [1 | 32 | 128, 32 | 128])) {
            Some([rows, k]) => Err(Failure::unsupported("recipe", format!("{rows}x{k} blocks"))),
            None => Ok(blocks.map(|[rows, k]| Self { rows, k })),
        }
    }

    /// `transform_sf_into_required_layout` repeats a block's scales for each row when it packs them,
    /// and its result suits the recipe that it was given too.
    fn as_packed_for(self, operand: &Operand<'_>, [axis, _]: [usize; 2]) -> Self {
        let rows = |tensor: Tensor<'_>| tensor.shape().get(axis).copied();
        let is_repeated =
            has_packed_scales(operand) && operand.scales().and_then(rows) == rows(operand.values());
        if is_repeated { Self { rows: 1, ..self } } else { self }
    }

    fn check_shape(self, names: Names, operand: &Operand<'_>, axes: [usize; 2]) -> Result<()> {
        let scales = scales_of(names, operand)?;
        let values = operand.values();
        let values = values.shape();
        if values.len() < 2 {
            return Ok(()); // The operation refuses the values themselves.
        }
        let block = |axis| match axis {
            _ if axis == axes[0] => self.rows,
            _ if axis == axes[1] => self.k,
            _ => 1,
        };
        let scales_per_entry = if scales.dtype() == DType::I32 { 4 } else { 1 };
        let elements_along_k = self.k * scales_per_entry / operand.values_per_element();
        let step = |axis| if axis == axes[1] { elements_along_k } else { block(axis) };
        let counts = values.iter().enumerate().map(|(axis, size)| size.div_ceil(step(axis)));
        if !counts.clone().eq(scales.shape().iter().copied()) {
            let shape: Vec<_> = counts.collect();
            let [first, second] = [axes[0].min(axes[1]), axes[0].max(axes[1])].map(block);
            let expected = format!("shape {shape:?} for the recipe's {first}x{second} blocks");
            return Err(Failure::invalid(
                names.scales,
                expected,
                format!("shape {:?}", scales.shape()),
            ));
        }
        Ok(())
    }
}

/// Only such operands need to be told their blocks.
pub fn has_packed_scales(operand: &Operand<'_>) -> bool {
    operand.scales().is_some_and(|words| words.dtype() == DType::I32)
}

fn scales_of<'a>(names: Names, operand: &Operand<'a>) -> Result<Tensor<'a>> {
    let lone = || Failure::wrong_type(names.values, "a pair (values, scales)", "a tensor");
    operand.scales().ok_or_else(lone)
}

/// The last two axes, as those of the rows and of K.
fn last_axes(operand: &Operand<'_>, k_is_last: bool) -> [usize; 2] {
    let first = operand.values().shape().len().saturating_sub(2);
    if k_is_last { [first, first + 1] } else { [first + 1, first] }
}

fn sizes<const COUNT: usize>(name: &'static str, object: &Object<'_>) -> Result<[usize; COUNT]> {
    match object.extract::<[usize; COUNT]>() {
        Ok(sizes) if !sizes.contains(&0) => Ok(sizes),
        _ => Err(Failure::invalid(
            name,
            format!("{COUNT} positive block sizes"),
            format!("{object:?}"),
        )),
    }
}
