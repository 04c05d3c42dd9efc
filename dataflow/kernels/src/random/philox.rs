//! Philox 4x32-10, the counter-based generator of Salmon, Moraes, Dror and Shaw (2011).

/// A key, and the number of the next block of four words.
#[derive(Clone, Copy)]
pub struct Philox {
    pub key: u64,
    pub counter: u128,
}

impl Philox {
    /// The generator of an op with these two seed attributes.
    pub fn seeded([first, second]: [u64; 2]) -> Self {
        Self { key: first, counter: u128::from(second) << 64 }
    }

    /// The generator of a stateless op. Its seeds are scrambled, since they are often consecutive.
    pub fn scrambled([first, second]: [u64; 2]) -> Self {
        let counter = u128::from(second) << 64 | u128::from(first);
        Self::seeded(bytemuck::cast(Self { key: 0x0246_1e29_3ec8_f720, counter }.block()))
    }

    pub fn skip(self, blocks: u128) -> Self {
        Self { counter: self.counter.wrapping_add(blocks), ..self }
    }

    #[inline(always)]
    pub fn block(&mut self) -> [u32; 4] {
        let mut key: [u32; 2] = bytemuck::cast(self.key);
        let mut words: [u32; 4] = bytemuck::cast(self.counter);
        for _ in 0..10 {
            let a = u64::from(words[0]) * 0xd251_1f53;
            let b = u64::from(words[2]) * 0xcd9e_8d57;
            let mixed =
                [(b >> 32) as u32 ^ words[1] ^ key[0], (a >> 32) as u32 ^ words[3] ^ key[1]];
            words = [mixed[0], b as u32, mixed[1], a as u32];
            key = [key[0].wrapping_add(0x9e37_79b9), key[1].wrapping_add(0xbb67_ae85)];
        }
        *self = self.skip(1);
        words
    }
}
