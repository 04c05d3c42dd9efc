//! The copies and the arithmetic of a call, between its input, its output and scratch memory.
#![allow(unsafe_code)]

use std::ops::Range;
use std::ptr::NonNull;

use smallvec::SmallVec;
use tensorlane_base::{Result, error};
use tensorlane_rendezvous_rdma::Endpoint;
use tensorlane_tensor::{Buffer, BufferMut, copy_bytes};
use tensorlane_transport::{PAST_CACHE_FROM, stage_piece};

use crate::arithmetic::Arithmetic;
use crate::memory::Sides;
use crate::piece::{Held, Piece};

/// Ranges here count bytes.
pub struct Workspace<'a> {
    pub endpoint: &'a Endpoint,
    pub sides: &'a Sides<'a>,
    pub arithmetic: Option<Arithmetic>,
}

/// A piece's contiguous bytes, and any copy that had to be made for that.
struct Contiguous(
    NonNull<[u8]>,
    #[expect(dead_code, reason = "it keeps the bytes")] Option<Box<Buffer>>,
);

impl Workspace<'_> {
    #[inline]
    pub fn input<'p>(&self, bytes: Range<usize>, is_overwritten: bool) -> Piece<'p> {
        match self.sides.input_in_output() {
            Some(start) => {
                let bytes = start + bytes.start..start + bytes.end;
                Piece::Callers { is_output: true, bytes, is_overwritten }
            }
            None => Piece::Callers { is_output: false, bytes, is_overwritten: false },
        }
    }

    /// A piece's bytes, if they are contiguous. They do not change while a schedule has the piece in hand.
    #[inline]
    pub fn as_ptr(&self, piece: &Piece<'_>) -> Option<NonNull<[u8]>> {
        match piece {
            Piece::Callers { is_output, bytes, .. } => {
                self.sides.side(*is_output).part(bytes.clone())
            }
            Piece::Held(held) => Some(NonNull::from(&*held.bytes)),
        }
    }

    /// A copy in registered memory, for another rank to read.
    #[inline]
    pub fn stage(&self, piece: &Piece<'_>) -> Result<Buffer> {
        let mut copy = BufferMut::new(self.endpoint, piece.byte_len())?;
        match self.as_ptr(piece) {
            // SAFETY: the piece lives and does not change.
            Some(bytes) => stage_piece(&mut copy, unsafe { bytes.as_ref() }),
            None => self.read(piece, &mut copy),
        }
        Ok(copy.freeze())
    }

    #[inline]
    fn read(&self, piece: &Piece<'_>, into: &mut [u8]) {
        match piece {
            Piece::Callers { is_output, bytes, .. } => {
                self.sides.side(*is_output).read(bytes.start, into);
            }
            Piece::Held(held) => copy_bytes(into, &held.bytes),
        }
    }

    #[inline]
    fn contiguous(&self, piece: &Piece<'_>) -> Result<Contiguous> {
        if let Some(bytes) = self.as_ptr(piece) {
            return Ok(Contiguous(bytes, None));
        }
        let mut copy = BufferMut::new(self.endpoint, piece.byte_len())?;
        self.read(piece, &mut copy);
        let copy = Box::new(copy.freeze());
        Ok(Contiguous(NonNull::from(&**copy), Some(copy)))
    }

    pub fn concat<'p>(&self, pieces: &[Piece<'p>]) -> Result<Piece<'p>> {
        let mut filled = pieces.iter().filter(|piece| piece.byte_len() > 0);
        if let (Some(only), None) = (filled.next(), filled.next()) {
            return Ok(only.clone());
        }
        let is_wide = pieces.iter().any(Piece::is_wide);
        let len_of = |piece: &Piece<'_>| piece.narrow_len() << u8::from(is_wide);
        let mut joined = BufferMut::new(self.endpoint, pieces.iter().map(len_of).sum())?;
        let mut at = 0;
        for piece in pieces {
            let into = &mut joined[at..][..len_of(piece)];
            match piece.is_wide() == is_wide {
                true => self.read(piece, into),
                false => self.fold_to(into.into(), std::slice::from_ref(piece), None)?,
            }
            at += len_of(piece);
        }
        Ok(Piece::Held(Held::own(joined.freeze(), is_wide)))
    }

    pub fn fold<'p>(&self, operands: &[Piece<'p>], members: Option<usize>) -> Result<Piece<'p>> {
        let len = operands[0].narrow_len();
        if len == 0 || (operands.len() == 1 && members.is_none()) {
            return Ok(operands[0].clone());
        }
        let is_wide = members.is_none() && self.arithmetic.is_some_and(|it| it.is_widening());
        let mut sum = BufferMut::new(self.endpoint, len << u8::from(is_wide))?;
        self.fold_to(NonNull::from(&mut *sum), operands, members)?;
        Ok(Piece::Held(Held::own(sum.freeze(), is_wide)))
    }

    #[inline]
    pub fn fold_into(&self, at: usize, operands: &[Piece<'_>], members: usize) -> Result<()> {
        let len = operands[0].narrow_len();
        match self.sides.output.part(at..at + len) {
            _ if len == 0 => Ok(()),
            Some(out) if !self.is_cold(out, operands) => self.fold_to(out, operands, Some(members)),
            _ => self.store(at, &self.fold(operands, Some(members))?),
        }
    }

    /// Whether some of a large output is not in the cache, since nothing has just read it. Storing a sum to it
    /// past the cache then saves fetching its old bytes.
    #[inline]
    fn is_cold(&self, out: NonNull<[u8]>, operands: &[Piece<'_>]) -> bool {
        self.sides.output.as_ptr().is_some_and(|all| all.len() >= PAST_CACHE_FROM)
            && operands.iter().all(|operand| self.as_ptr(operand) != Some(out))
    }

    /// `out` is scratch memory or some of the output, and is at most one of the operands.
    #[inline]
    fn fold_to(
        &self,
        mut out: NonNull<[u8]>,
        operands: &[Piece<'_>],
        members: Option<usize>,
    ) -> Result<()> {
        let arithmetic = self.arithmetic.ok_or_else(|| error!(Internal, "it has no reduction"))?;
        let mut parts = SmallVec::<[Contiguous; 4]>::new();
        for operand in operands {
            parts.push(self.contiguous(operand)?);
        }
        let operands = parts.iter().map(|Contiguous(bytes, _)| match bytes.addr() == out.addr() {
            true => None,
            // SAFETY: the operands live and do not change, and none but `out` itself overlaps that.
            false => Some(unsafe { bytes.as_ref() }),
        });
        let operands = SmallVec::<[_; 4]>::from_iter(operands);
        // SAFETY: it is writable, and a schedule writes nothing that a peer or a device is using.
        arithmetic.fold(unsafe { out.as_mut() }, &operands, members);
        Ok(())
    }

    #[inline]
    pub fn store(&self, at: usize, piece: &Piece<'_>) -> Result<()> {
        let output = &self.sides.output;
        let is_there = match piece {
            Piece::Callers { is_output: true, bytes, .. } => bytes.start == at,
            _ => self.as_ptr(piece).is_some_and(|it| Some(it) == output.part(at..at + it.len())),
        };
        if !is_there && piece.byte_len() > 0 {
            let from = self.contiguous(piece)?;
            // SAFETY: the piece lives and does not change, and is not where it is going.
            output.write(at, unsafe { from.0.as_ref() });
        }
        Ok(())
    }

    pub fn clear(&self, bytes: Range<usize>) {
        /// Aligned for any element, and a multiple of each one's size.
        static ZEROS: [u64; 512] = [0; 512];
        let zeros: &[u8] = bytemuck::cast_slice(&ZEROS);
        for start in bytes.clone().step_by(zeros.len()) {
            self.sides.output.write(start, &zeros[..zeros.len().min(bytes.end - start)]);
        }
    }
}
