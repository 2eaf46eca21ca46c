//! Reads an expression such as `bhr,hdr->bhd` as a product of matrices.

use crate::{Error, Result};

/// What each axis of the three tensors is to the product.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) struct Expression {
    /// Batch, M and K.
    pub a: Axes,
    /// Batch, N and K.
    pub b: Axes,
    /// Batch, M and N. It lacks the batch if the expression sums over that too.
    pub out: Axes,
}

/// A tensor's own axes, in the order of a matrix or of a stack of matrices.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) struct Axes {
    batch: Option<usize>,
    pub matrix: [usize; 2],
}

impl Axes {
    pub fn rank(self) -> usize {
        2 + usize::from(self.batch.is_some())
    }

    /// The same axes with the batch and K exchanged.
    fn with_k_as_batch(self) -> Option<Self> {
        Some(Self { batch: Some(self.matrix[1]), matrix: [self.matrix[0], self.batch?] })
    }

    /// Sizes or strides in the stack's order, with `absent` for a missing batch.
    pub fn gather(self, own: &[usize], absent: usize) -> [usize; 3] {
        [self.batch.map_or(absent, |axis| own[axis]), own[self.matrix[0]], own[self.matrix[1]]]
    }

    /// The inverse of [`Axes::gather`], whose first [`Axes::rank`] entries count.
    pub fn scatter(self, [batch, rows, cols]: [usize; 3]) -> [usize; 3] {
        let mut own = [batch; 3];
        (own[self.matrix[0]], own[self.matrix[1]]) = (rows, cols);
        own
    }
}

impl Expression {
    pub fn parse(text: &str) -> Result<Self> {
        let malformed = || {
            let expected = "two inputs and an output in letters, such as \"bhr,hdr->bhd\"";
            Error::invalid("expr", expected, format!("{text:?}"))
        };
        let (inputs, out) = text.split_once("->").ok_or_else(malformed)?;
        let (a, b) = inputs.split_once(',').ok_or_else(malformed)?;
        let terms @ [a, b, out] = [a, b, out].map(str::trim);
        let is_letters = |term: &&str| term.bytes().all(|byte| byte.is_ascii_alphabetic());
        if !terms.iter().all(is_letters) || out.chars().any(|axis| !inputs.contains(axis)) {
            return Err(malformed());
        }
        Self::as_product(a, b, out).ok_or_else(|| {
            Error::Unsupported(format!(
                "expr: no kernel takes {text:?}; it must be a product of two matrices, with at \
                 most one more axis, which both inputs have"
            ))
        })
    }

    /// Whether the inputs have a batch that the output lacks.
    pub fn sums_batch(self) -> bool {
        self.out.rank() < self.a.rank()
    }

    /// The same sum with the other of its two summed axes as K, if it has two.
    pub fn with_other_k(self) -> Option<Self> {
        let (a, b) = (self.a.with_k_as_batch()?, self.b.with_k_as_batch()?);
        self.sums_batch().then_some(Self { a, b, ..self })
    }

    fn as_product(a: &str, b: &str, out: &str) -> Option<Self> {
        let m = a.chars().find(|&axis| !b.contains(axis))?;
        let n = b.chars().find(|&axis| !a.contains(axis))?;
        let k = a.chars().rfind(|&axis| b.contains(axis) && !out.contains(axis))?;
        let batch = a.chars().find(|&axis| axis != m && axis != k);
        let axes = |term: &str, batch: Option<char>, rows: char, cols: char| {
            let batch = if let Some(axis) = batch { Some(term.find(axis)?) } else { None };
            let axes = Axes { batch, matrix: [term.find(rows)?, term.find(cols)?] };
            (term.len() == axes.rank()).then_some(axes)
        };
        Some(Self {
            a: axes(a, batch, m, k)?,
            b: axes(b, batch, n, k)?,
            out: axes(out, batch.filter(|&axis| out.contains(axis)), m, n)?,
        })
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn finds_the_roles_of_the_axes() {
        let stack = |batch, matrix| Axes { batch, matrix };
        let gradient = Expression::parse("bhd, bhr -> hdr").unwrap();
        assert_eq!([gradient.a, gradient.b], [stack(Some(1), [2, 0]); 2]);
        assert_eq!(gradient.out, stack(Some(0), [1, 2]));
        let summed = Expression::parse("bmk,bnk->nm").unwrap();
        assert_eq!((summed.a, summed.out), (stack(Some(0), [1, 2]), stack(None, [1, 0])));
    }

    #[test]
    fn tells_mistakes_from_other_contractions() {
        for text in ["", "mk,nk", "mk->m", "a,b,c->a", "mk,nk->mx", "m1,n1->mn", "mé,né->mn"] {
            let error = Expression::parse(text).unwrap_err();
            assert!(matches!(error, Error::InvalidArgument { argument: "expr", .. }), "{text}");
        }
        for text in ["k,k->", "mk,nk->m", "mmk,nk->mn", "mk,nk->mnn", "bmk,nk->bmn", "m,n->mn"] {
            assert!(matches!(Expression::parse(text), Err(Error::Unsupported(_))), "{text}");
        }
    }
}
