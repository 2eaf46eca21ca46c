//! DeepGEMM's recipes, which state the blocks that the library reads from the scales' shapes.

use ferrogemm::{DType, Tensor};
use pyo3::prelude::*;

use crate::call::{Factor, Names, Object};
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
    /// The blocks of `a` and `b`, from `recipe` or else from `recipe_a` and `recipe_b`.
    pub fn read(
        recipe: Option<&Object<'_>>,
        recipe_a: Option<&Object<'_>>,
        recipe_b: Option<&Object<'_>>,
    ) -> Result<[Self; 2]> {
        let blocks = match (recipe, recipe_a, recipe_b) {
            (None, None, None) => [[1, 128], [128, 128]],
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
        match blocks.iter().find(|block| !matches!(block, [1 | 128, 128])) {
            Some([rows, k]) => Err(Failure::unsupported("recipe", format!("{rows}x{k} blocks"))),
            None => Ok(blocks.map(|[rows, k]| Self { rows, k })),
        }
    }

    /// The scales of an operand that is a pair in types that have kernels.
    pub fn check_types<'a>(names: Names, factor: &Factor<'a>) -> Result<Tensor<'a>> {
        let Some(scales) = factor.scales else {
            return Err(Failure::wrong_type(names.values, "a pair (values, scales)", "a tensor"));
        };
        if factor.values.dtype() == DType::U8 {
            return Err(Failure::unsupported(names.values, "packed FP4 values"));
        }
        if scales.dtype() == DType::I32 {
            return Err(Failure::unsupported(names.scales, "packed UE8M0 scales"));
        }
        Ok(scales)
    }

    /// Checks that an operand's scales follow this recipe along its last two axes.
    pub fn check(self, names: Names, factor: &Factor<'_>, k_is_last: bool) -> Result<()> {
        let first = factor.values.shape().len().saturating_sub(2);
        self.check_along(
            names,
            factor,
            if k_is_last { [first, first + 1] } else { [first + 1, first] },
        )
    }

    /// The same, for an operand whose rows and K are these two of its axes.
    pub fn check_along(self, names: Names, factor: &Factor<'_>, axes: [usize; 2]) -> Result<()> {
        let scales = Self::check_types(names, factor)?;
        let values = factor.values.shape();
        if values.len() < 2 {
            return Ok(()); // The operation refuses the values themselves.
        }
        let block = |axis| match axis {
            _ if axis == axes[0] => self.rows,
            _ if axis == axes[1] => self.k,
            _ => 1,
        };
        let counts = values.iter().enumerate().map(|(axis, size)| size.div_ceil(block(axis)));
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
