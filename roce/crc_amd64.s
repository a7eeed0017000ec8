//go:build !purego

#include "textflag.h"

// FOLD carries each 128-bit block of acc forward by the distance of k.
#define FOLD(k, acc, tmp) \
	VPCLMULQDQ $0x00, k, acc, tmp; \
	VPCLMULQDQ $0x11, k, acc, acc; \
	VPXOR      tmp, acc, acc

// ABSORB is FOLD, and then adds data.
#define ABSORB(k, acc, tmp, data) \
	VPCLMULQDQ $0x00, k, acc, tmp; \
	VPCLMULQDQ $0x11, k, acc, acc; \
	VPTERNLOGQ $0x96, data, tmp, acc

// func foldPacket(r register, p *byte, n int, k *[8][2]uint64) register
TEXT ·foldPacket(SB), NOSPLIT, $0-36
	MOVL r+0(FP), AX
	MOVQ p+8(FP), SI
	MOVQ n+16(FP), CX
	MOVQ k+24(FP), DX

	// The masked BTH, with the register mixed in, ends a block that starts with zeros.
	MOVQ    $0xff00000000, BX
	ORQ     (SI), BX
	XORQ    AX, BX
	VMOVQ   BX, X0
	VPINSRD $2, 8(SI), X0, X0
	VPSLLDQ $4, X0, X0
	VMOVDQU (DX), X9
	FOLD(X9, X0, X4)

	CMPB ·foldWider(SB), $0
	JEQ  narrow
	TESTB $128, CL
	JEQ  wider

narrow:
	VPXOR          12(SI), Y0, Y0
	VMOVDQU        44(SI), Y1
	VMOVDQU        76(SI), Y2
	VMOVDQU        108(SI), Y3
	ADDQ           $140, SI
	VBROADCASTI128 64(DX), Y8
	SUBQ           $128, CX
	JZ             merge

loop:
	FOLD(Y8, Y0, Y4)
	FOLD(Y8, Y1, Y5)
	FOLD(Y8, Y2, Y6)
	FOLD(Y8, Y3, Y7)
	VPXOR (SI), Y0, Y0
	VPXOR 32(SI), Y1, Y1
	VPXOR 64(SI), Y2, Y2
	VPXOR 96(SI), Y3, Y3
	ADDQ  $128, SI
	SUBQ  $128, CX
	JNZ   loop

merge:
	VBROADCASTI128 48(DX), Y10
	VBROADCASTI128 32(DX), Y11
	VBROADCASTI128 16(DX), Y12
	FOLD(Y10, Y0, Y4)
	FOLD(Y11, Y1, Y5)
	FOLD(Y12, Y2, Y6)
	VPXOR          Y1, Y0, Y0
	VPXOR          Y3, Y2, Y2
	VPXOR          Y2, Y0, Y0

reduce:
	VEXTRACTI128   $1, Y0, X1
	FOLD(X9, X0, X4)
	VPXOR          X1, X0, X0

	// 128 bits to 96, then to 64.
	VPCMPEQD   X3, X3, X3
	VPSRLQ     $32, X3, X3
	VPCLMULQDQ $0x00, 80(DX), X0, X1
	VPSRLDQ    $8, X0, X0
	VPXOR      X1, X0, X0
	VPAND      X3, X0, X1
	VPCLMULQDQ $0x10, 80(DX), X1, X1
	VPSRLDQ    $4, X0, X0
	VPXOR      X1, X0, X0

	// Barrett reduction to 32.
	VPAND      X3, X0, X1
	VPCLMULQDQ $0x10, 96(DX), X1, X1
	VPAND      X3, X1, X1
	VPCLMULQDQ $0x00, 96(DX), X1, X1
	VPXOR      X1, X0, X0
	VPEXTRD    $1, X0, AX
	VZEROUPPER
	MOVL       AX, ret+32(FP)
	RET

	// The same with 512-bit registers, for a multiple of 256 bytes.
wider:
	VPXORQ          12(SI), Z0, Z0
	VMOVDQU64       76(SI), Z1
	VMOVDQU64       140(SI), Z2
	VMOVDQU64       204(SI), Z3
	VBROADCASTI32X4 112(DX), Z8
	SUBQ            $256, CX
	JZ              widerMerge

widerLoop:
	ADDQ $256, SI
	ABSORB(Z8, Z0, Z4, 12(SI))
	ABSORB(Z8, Z1, Z5, 76(SI))
	ABSORB(Z8, Z2, Z6, 140(SI))
	ABSORB(Z8, Z3, Z7, 204(SI))
	SUBQ $256, CX
	JNZ  widerLoop

widerMerge:
	VBROADCASTI32X4 64(DX), Z10
	VBROADCASTI32X4 32(DX), Z11
	VBROADCASTI128  16(DX), Y12
	ABSORB(Z10, Z0, Z4, Z2)
	ABSORB(Z10, Z1, Z5, Z3)
	ABSORB(Z11, Z0, Z4, Z1)
	VEXTRACTI64X4   $1, Z0, Y1
	FOLD(Y12, Y0, Y4)
	VPXOR           Y1, Y0, Y0
	JMP             reduce

// func hasVPCLMULQDQ() bool
TEXT ·hasVPCLMULQDQ(SB), NOSPLIT, $0-1
	MOVL  $7, AX
	XORL  CX, CX
	CPUID
	BTL   $10, CX
	SETCS ret+0(FP)
	RET
