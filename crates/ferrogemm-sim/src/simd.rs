//! The two loops where a simulated GEMM spends its time, compiled for wide vectors where the
//! processor has them.

#![allow(unsafe_code)]

/// Defines a function whose body is compiled twice, with and without AVX2 and FMA.
macro_rules! vectorised {
    ($(#[$doc:meta])* pub fn $name:ident($($arg:ident: $ty:ty),*) $(-> $out:ty)? $body:block) => {
        $(#[$doc])*
        pub fn $name($($arg: $ty),*) $(-> $out)? {
            #[cfg(target_arch = "x86_64")]
            if is_x86_feature_detected!("avx2") && is_x86_feature_detected!("fma") {
                #[target_feature(enable = "avx2,fma")]
                fn wide($($arg: $ty),*) $(-> $out)? $body
                // SAFETY: the processor has both features.
                return unsafe { wide($($arg),*) };
            }
            $body
        }
    };
}

/// The bits of `value`, with every NaN turned into the one that the GPU produces.
#[inline(always)]
pub fn canonical_bits(value: f32) -> u32 {
    if value.is_nan() { 0x7fff_ffff } else { value.to_bits() }
}

vectorised! {
    /// `a * b + c` on the bits of 32 floats.
    pub fn fused_multiply_add(a: &[u32; 32], b: &[u32; 32], c: &[u32; 32]) -> [u32; 32] {
        let mut result = [0; 32];
        for lane in 0..32 {
            let product = f32::from_bits(a[lane])
                .mul_add(f32::from_bits(b[lane]), f32::from_bits(c[lane]));
            result[lane] = canonical_bits(product);
        }
        result
    }
}

vectorised! {
    /// Multiplies 16 rows, given as `a[k][row]`, by four columns. Returns `product[column][row]`.
    pub fn multiply_16x4(a: &[[f32; 16]], columns: [&[f32]; 4]) -> [[f32; 16]; 4] {
        let mut product = [[0.0; 16]; 4];
        let [b0, b1, b2, b3] = columns;
        for ((((a, b0), b1), b2), b3) in a.iter().zip(b0).zip(b1).zip(b2).zip(b3) {
            for (sums, b) in product.iter_mut().zip([b0, b1, b2, b3]) {
                for row in 0..16 {
                    sums[row] = a[row].mul_add(*b, sums[row]);
                }
            }
        }
        product
    }
}
