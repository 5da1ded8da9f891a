//! Going from a frame to its caller's, by the unwind tables that compilers leave in `.eh_frame`.
//!
//! libgcc's unwinder and libunwind take locks under which they and their users allocate, so an allocator cannot call
//! them. `gimli` reads the tables here, built without `alloc`: it can neither lock nor allocate. Each word of the stack
//! is checked before it is read, so a wrong table ends the stack and not the program.

use std::slice;

use gimli::{
    BaseAddresses, CfaRule, EhFrame, EhFrameHdr, EhFrameOffset, EndianSlice, NativeEndian, Operation,
    Register, RegisterRule, UnwindContext, UnwindContextStorage, UnwindExpression, UnwindSection,
    UnwindTableRow,
};

use crate::os::objects::{SMALLEST_PAGE, is_readable};
use crate::os::{Zeroable, memory};

/// DWARF's numbers for the stack pointer, the frame pointer, and the base that some compilers use for a realigned frame.
const FOLLOWED: [u16; 3] = if cfg!(target_arch = "aarch64") { [31, 29, 19] } else { [7, 6, 3] };

/// A place in a thread's calls.
pub(super) struct Frame {
    /// Just past the instruction that is being run, as a return address is.
    pub(super) address: usize,
    /// For each [`Origin`]. One that is not known is 0.
    registers: [usize; 5],
    /// The number of the last page of the stack that was found readable.
    readable: usize,
}

impl Frame {
    /// The calling function's frame, which can be unwound until that function returns. On a processor that is not
    /// known here it leads nowhere.
    #[inline(always)]
    pub(super) fn here() -> Self {
        #[allow(unused_assignments, reason = "the zeros are for other processors")]
        let (mut address, mut stack, mut frame, mut base) = (0usize, 0usize, 0usize, 0usize);
        // SAFETY: it only copies registers, to others that are not among them.
        #[cfg(target_arch = "x86_64")]
        unsafe {
            std::arch::asm!("lea rax, [rip]", "mov rcx, rsp", "mov rdx, rbp", "mov rsi, rbx",
                out("rax") address, out("rcx") stack, out("rdx") frame, out("rsi") base);
        }
        // SAFETY: as above.
        #[cfg(target_arch = "aarch64")]
        unsafe {
            std::arch::asm!("mov x1, sp", "adr x0, .", "mov x2, x29", "mov x3, x19",
                out("x0") address, out("x1") stack, out("x2") frame, out("x3") base);
        }
        Self { address, registers: [0, stack, frame, base, 0], readable: stack / SMALLEST_PAGE }
    }

    /// Becomes the caller's frame. `None` at the end of the stack.
    #[inline(always)]
    pub(super) fn step(&mut self, rule: &Rule) -> Option<()> {
        let top = self.value(rule.top)?;
        // Only a signal's handler can be on another stack than its caller.
        if top <= self.registers[Origin::Stack as usize] && !rule.is_signal {
            return None;
        }
        self.registers[Origin::Top as usize] = top;
        let address = without_signature(self.value(rule.return_address)?);
        let (frame, base) = (self.value(rule.saved[0]).unwrap_or(0), self.value(rule.saved[1]).unwrap_or(0));
        // A signal returns to the instruction that it interrupted.
        self.address = address.wrapping_add(rule.is_signal.into());
        self.registers = [0, top, frame, base, 0];
        (address >= SMALLEST_PAGE).then_some(())
    }

    #[inline(always)]
    fn value(&mut self, value: Value) -> Option<usize> {
        let from = self.registers[value.from as usize];
        let sum = (from != 0).then_some(from.wrapping_add_signed(value.offset as isize))?;
        if !value.is_stored {
            return Some(sum);
        }
        if !sum.is_multiple_of(8) || sum / SMALLEST_PAGE != self.readable && !is_readable(sum) {
            return None;
        }
        self.readable = sum / SMALLEST_PAGE;
        // SAFETY: the word is aligned, and its page is readable.
        Some(unsafe { memory::pointer(sum).cast::<usize>().read_volatile() })
    }
}

/// Arm's pointer authentication signs a return address in its upper bits.
fn without_signature(address: usize) -> usize {
    if cfg!(target_arch = "aarch64") { address & ((1 << 48) - 1) } else { address }
}

#[derive(Clone, Copy)]
#[repr(u8)]
enum Origin {
    Unknown,
    Stack,
    Frame,
    Base,
    /// The caller's stack pointer, which DWARF calls the CFA.
    Top,
}

/// A sum, or the word that is stored at it.
#[derive(Clone, Copy)]
struct Value {
    from: Origin,
    offset: i32,
    is_stored: bool,
}

impl Value {
    const UNKNOWN: Self = Self::sum(Origin::Unknown, 0);

    const fn sum(from: Origin, offset: i32) -> Self {
        Self { from, offset, is_stored: false }
    }

    const fn stored(self) -> Self {
        Self { is_stored: true, ..self }
    }

    fn in_register(Register(number): Register, offset: i64) -> Option<Self> {
        let index = FOLLOWED.iter().position(|&followed| followed == number)?;
        Some(Self::sum([Origin::Stack, Origin::Frame, Origin::Base][index], offset.try_into().ok()?))
    }
}

/// How to find the caller's frame from one instruction.
#[derive(Clone, Copy)]
pub(super) struct Rule {
    top: Value,
    return_address: Value,
    /// The caller's frame pointer and base.
    saved: [Value; 2],
    is_signal: bool,
}

// SAFETY: integers, `false` and the first variant of a `u8` enum.
unsafe impl Zeroable for Rule {}

/// Room for as many registers and remembered rows as compilers use.
struct OnStack;

impl UnwindContextStorage<usize> for OnStack {
    type Rules = [(Register, RegisterRule<usize>); 24];
    type Stack = [UnwindTableRow<usize, Self>; 4];
}

impl Rule {
    const END: Self = Self {
        top: Value::UNKNOWN,
        return_address: Value::UNKNOWN,
        saved: [Value::UNKNOWN; 2],
        is_signal: false,
    };

    /// For generated code, whose tables are behind libgcc's lock: most keeps a frame pointer. On Arm that does not
    /// give the caller's stack pointer.
    pub(super) const FOR_GENERATED_CODE: Self = match cfg!(target_arch = "x86_64") {
        true => Self {
            top: Value::sum(Origin::Frame, 16),
            return_address: Value::sum(Origin::Top, -8).stored(),
            saved: [Value::sum(Origin::Top, -16).stored(), Value::UNKNOWN],
            is_signal: false,
        },
        false => Self::END,
    };

    /// The rule for an instruction, which ends the stack if the tables have none that can be followed.
    ///
    /// # Safety
    /// `index` is 0, or the `.eh_frame_hdr` of an object that stays loaded during the call.
    #[cold]
    #[inline(never)]
    pub(super) unsafe fn at(address: usize, index: usize) -> Self {
        // SAFETY: the caller's conditions are that function's.
        let entry = unsafe { entry_for(address, index) };
        entry.and_then(|(tables, offset)| Self::read(address as u64, tables, offset)).unwrap_or(Self::END)
    }

    fn read(address: u64, tables: &[u8], offset: usize) -> Option<Self> {
        let bases = BaseAddresses::default().set_eh_frame(tables.as_ptr().addr() as u64);
        let mut section = EhFrame::new(tables, NativeEndian);
        if cfg!(target_arch = "aarch64") {
            section.set_vendor(gimli::Vendor::AArch64);
        }
        let entry = section.fde_from_offset(&bases, EhFrameOffset(offset), EhFrame::cie_from_offset).ok()?;
        let mut context = UnwindContext::<usize, OnStack>::new_in();
        let row = entry.unwind_info_for_address(&section, &bases, &mut context, address).ok()?;

        // Signals and realigned stacks need expressions, of these two forms.
        let computed = |expression: &UnwindExpression<usize>| {
            let mut steps = expression.get(&section).ok()?.operations(entry.cie().encoding());
            let Operation::RegisterOffset { register, offset, .. } = steps.next().ok()?? else { return None };
            match (Value::in_register(register, offset)?, steps.next().ok()?, steps.next().ok()?) {
                (sum, None, _) => Some(sum),
                (sum, Some(Operation::Deref { .. }), None) => Some(sum.stored()),
                _ => None,
            }
        };
        let callers = |register| match row.register(register) {
            None | Some(RegisterRule::SameValue) => Value::in_register(register, 0),
            Some(RegisterRule::Offset(offset)) => {
                Some(Value::sum(Origin::Top, offset.try_into().ok()?).stored())
            }
            Some(RegisterRule::Expression(place)) => {
                computed(&place).filter(|it| !it.is_stored).map(Value::stored)
            }
            Some(_) => None,
        };
        Some(Self {
            top: match row.cfa() {
                CfaRule::RegisterAndOffset { register, offset } => Value::in_register(*register, *offset)?,
                CfaRule::Expression(expression) => computed(expression)?,
            },
            return_address: callers(entry.cie().return_address_register())?,
            saved: [1, 2].map(|index| callers(Register(FOLLOWED[index])).unwrap_or(Value::UNKNOWN)),
            is_signal: entry.is_signal_trampoline(),
        })
    }
}

/// The part of `.eh_frame` from a function's common entry to the end of its own, and the offset of its own there.
/// Nothing in memory says how long the whole section is.
///
/// # Safety
/// As for [`Rule::at`].
unsafe fn entry_for<'a>(address: usize, index: usize) -> Option<(&'a [u8], usize)> {
    /// The version and the encodings that linkers write: a count of 4 bytes, and pairs of 4 bytes each.
    const USUAL_INDEX: [u8; 4] = [1, 0x1b, 0x03, 0x3b];
    // SAFETY: it is called for words of the object's tables, which are loaded and never written.
    let word = |at: usize| unsafe { memory::pointer(at).cast::<u32>().read_unaligned() };
    // SAFETY: it is called for parts of those tables, with the lengths that they give.
    let bytes = |at: usize, len: usize| unsafe { slice::from_raw_parts(memory::pointer(at), len) };
    if index == 0 || word(index).to_ne_bytes() != USUAL_INDEX {
        return None;
    }
    let bases = BaseAddresses::default().set_eh_frame_hdr(index as u64);
    let header = EndianSlice::new(bytes(index, 12 + 8 * word(index + 8) as usize), NativeEndian);
    let header = EhFrameHdr::from(header).parse(&bases, 8).ok()?;
    let own = header.table()?.lookup(address as u64, &bases).ok()?.direct().ok()? as usize;
    // An entry begins with its length, and the distance back to its common entry. The greatest length is an escape.
    let len = Some(word(own)).filter(|&len| len != u32::MAX)? as usize;
    let offset = (word(own + 4) as usize).checked_sub(4)?;
    Some((bytes(own.checked_sub(offset)?, offset + 4 + len), offset))
}
