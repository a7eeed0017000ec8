package sim

import (
	"bytes"
	"crypto/aes"
	"crypto/cipher"
	"crypto/ecdh"
	"crypto/hkdf"
	"crypto/hmac"
	"crypto/sha256"
	"errors"
	"fmt"
	"slices"

	handshake "github.com/flynn/noise"

	"ipoibd/roce"
)

// These must never be seen on an encrypted link.
var (
	errNonce     = errors.New("a key and nonce were used twice")
	errClearText = errors.New("a packet left in clear text")
	errUnread    = errors.New("a packet is not sealed as the manual says")
)

const (
	icrcLen        = 4
	madAt          = bthLen + dethLen
	initiationType = 1
	responseType   = 2
	helloType      = 4
)

// wiretap reads an encrypted link as its operator could, with the cluster keys,
// the host keys and the hosts' key logs. It shares no code with package secure.
type wiretap struct {
	sim         *sim
	clusterKeys [][]byte
	ephemerals  map[[32]byte][]byte // the private keys, by public key
	initiations map[handshakeID][]byte
	keys        map[uint32][]tappedKey // by ID; in a large cluster some keys share one
	nonces      map[nonceID]bool
}

type handshakeID struct {
	initiator, responder roce.GID
	stamp                uint64
}

type tappedKey struct {
	key  [16]byte
	aead cipher.AEAD
	iv   []byte
}

type nonceID struct {
	key            [16]byte // zero for a group key
	keyID, counter uint32
	stream         byte
}

func newWiretap(s *sim, clusterKeys [][]byte) *wiretap {
	return &wiretap{
		sim: s, clusterKeys: clusterKeys, ephemerals: map[[32]byte][]byte{},
		initiations: map[handshakeID][]byte{}, keys: map[uint32][]tappedKey{}, nonces: map[nonceID]bool{},
	}
}

// Write takes a line of a key log.
func (w *wiretap) Write(line []byte) (int, error) {
	var public, private []byte
	if _, err := fmt.Sscanf(string(line), "%x %x", &public, &private); err != nil {
		return 0, err
	}
	w.ephemerals[[32]byte(public)] = private
	return len(line), nil
}

func isSealed(packet []byte) bool { return packet[8]&1 != 0 }

// keyMessageType returns the type of a key exchange message, or 0 for any other packet.
func keyMessageType(packet []byte) uint16 {
	if isSealed(packet) || destQPNOf(packet) != roce.QP1 || packet[madAt+1] != 9 {
		return 0
	}
	return be.Uint16(packet[madAt+16:])
}

// read checks a packet as it leaves, and returns it in clear text.
func (w *wiretap) read(from *host, path *roce.Path, packet []byte) []byte {
	body := packet[:len(packet)-icrcLen]
	switch kind := keyMessageType(packet); {
	case kind == initiationType:
		w.initiations[handshakeID{path.Src, path.Dst, be.Uint64(body[madAt+8:])}] = body[madAt+24:]
	case kind == responseType:
		w.follow(handshakeID{path.Dst, path.Src, be.Uint64(body[madAt+8:])}, body[madAt:])
	case kind == helloType:
		w.open(path, 32, body[madAt:], 24)
	case isSealed(packet):
		stream := packet[7] & 0xf // the low bits of the QPN
		headers := headerLen(body)
		if opcodeOf(packet).IsUD() {
			stream += 16
		}
		return slices.Concat(body[:headers], w.open(path, stream, body, headers), packet[len(body):])
	case kind == 0 && from.encryption == require:
		w.sim.failf("%w: %v sent %s", errClearText, from, describe(packet))
	}
	return packet
}

// headerLen returns how much of a sealed packet is associated data.
func headerLen(body []byte) int {
	switch op := opcodeOf(body); {
	case op.IsUD() && destQPNOf(body) == roce.QP1:
		return len(body) - roce.SealLen
	case op.IsUD():
		return bthLen + dethLen
	case op == roce.OpAcknowledge || op == roce.OpSendLastImm || op == roce.OpSendOnlyImm:
		return bthLen + 4
	case op == roce.OpCNP:
		return bthLen + 16
	}
	return bthLen
}

// open checks a packet's nonce and decrypts its payload. The wiretap has no group keys,
// so it returns a multicast payload still encrypted.
func (w *wiretap) open(path *roce.Path, stream byte, sealed []byte, headers int) []byte {
	trailer := sealed[len(sealed)-8:]
	id := nonceID{keyID: be.Uint32(trailer), counter: be.Uint32(trailer[4:]), stream: stream}
	for _, k := range w.keys[id.keyID] {
		nonce := slices.Concat(make([]byte, 7), []byte{stream}, trailer[4:])
		for i := range nonce {
			nonce[i] ^= k.iv[i]
		}
		if text, err := k.aead.Open(nil, nonce, sealed[headers:len(sealed)-8], sealed[:headers]); err == nil {
			id.key = k.key
			w.recordNonce(id)
			return text
		}
	}
	w.recordNonce(id)
	if !path.Dst.Addr().IsMulticast() {
		w.sim.failf("%w: %+v", errUnread, id)
	}
	return sealed[headers : len(sealed)-roce.SealLen]
}

func (w *wiretap) recordNonce(id nonceID) {
	if w.nonces[id] {
		w.sim.failf("%w: %+v", errNonce, id)
	}
	w.nonces[id] = true
}

func expand(key []byte, label string) []byte {
	b, _ := hkdf.Expand(sha256.New, key, "ipoibd 1 "+label, 32)
	return b
}

// sharedKeyOf returns the cluster key or pairwise key that fits a response's MAC, or nil.
func (w *wiretap) sharedKeyOf(id handshakeID, response []byte) []byte {
	fits := func(key []byte) bool {
		mac := hmac.New(sha256.New, expand(key, "mac"))
		mac.Write(slices.Concat(id.responder[:], id.initiator[:], response[:240]))
		return bytes.HasPrefix(mac.Sum(nil), response[240:])
	}
	if i := slices.IndexFunc(w.clusterKeys, fits); i >= 0 {
		return w.clusterKeys[i]
	}
	product, _ := w.hostKeyAt(id.responder).ECDH(w.hostKeyAt(id.initiator).PublicKey())
	pairwise, _ := hkdf.Extract(sha256.New, product, []byte("ipoibd 2 pairwise"))
	if fits(pairwise) {
		return pairwise
	}
	return nil
}

func (w *wiretap) hostKeyAt(address roce.GID) *ecdh.PrivateKey {
	return w.sim.crypto.hostKeyOf(w.sim.fabric.byGID[address]).private
}

// follow repeats the responder's side of a handshake to derive the session's keys.
func (w *wiretap) follow(id handshakeID, response []byte) {
	initiation, key, version := w.initiations[id], w.sharedKeyOf(id, response), response[2]
	if key == nil {
		return
	}
	config := handshake.Config{
		CipherSuite:  handshake.NewCipherSuite(handshake.DH25519, handshake.CipherAESGCM, handshake.HashSHA256),
		Pattern:      handshake.HandshakeNN,
		PresharedKey: expand(key, "psk"),
		Random:       bytes.NewReader(w.ephemerals[[32]byte(response[24:])]),
		Prologue:     be.AppendUint64(slices.Concat(fmt.Appendf(nil, "ipoibd %d", version), id.initiator[:], id.responder[:], initiation[:8]), id.stamp),
	}
	noiseMessage := initiation[8:56]
	if version == 2 {
		static := w.hostKeyAt(id.responder)
		config.Pattern = handshake.HandshakeIX
		config.PresharedKeyPlacement = 2
		config.StaticKeypair = handshake.DHKey{Private: static.Bytes(), Public: static.PublicKey().Bytes()}
		noiseMessage = initiation[8:104]
	}
	state, _ := handshake.NewHandshakeState(config)
	if _, _, _, err := state.ReadMessage(nil, noiseMessage); err != nil {
		return
	}
	_, first, second, _ := state.WriteMessage(nil, nil)
	for _, secret := range [][32]byte{first.UnsafeKey(), second.UnsafeKey()} {
		b := expand(secret[:], "traffic")
		block, _ := aes.NewCipher(b[:16])
		aead, _ := cipher.NewGCM(block)
		keyID := be.Uint32(b[28:])
		w.keys[keyID] = append(w.keys[keyID], tappedKey{[16]byte(b), aead, b[16:28]})
	}
}
