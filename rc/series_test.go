package rc

import (
	"bytes"
	"math/rand/v2"
	"slices"
	"testing"

	"ipoibd/roce"
)

// receiveTrain gives a train to q, and returns how many packets it took in series.
func receiveTrain(q *QP, now roce.Time, train *roce.Train, ce, useSeries bool) (inSeries int) {
	var reader roce.Reader
	var p roce.Packet
	for reader.Reset(train); reader.More(); {
		if err := reader.Next(&p); err != nil {
			continue
		}
		err := q.Receive(now, &p, ce)
		if err == nil && useSeries {
			inSeries += q.ReceiveSeries(now, &reader, &p, ce)
		}
	}
	return inSeries
}

// transmitted returns the trains that q sends now.
func transmitted(q *QP, now roce.Time) []roce.Train {
	batch := roce.NewBatch(1<<18, 64)
	q.Advance(now)
	q.Transmit(now, batch, 1<<17)
	return batch.Trains()
}

// Two responders get the same trains, some of them damaged, repeated or marked.
func TestASeriesIsReceivedAsItsSinglePacketsAre(t *testing.T) {
	source := pattern(MaxMessage)
	for _, selective := range []bool{false, true} {
		random := rand.New(rand.NewPCG(1, 2))
		singly, together := newPair(1024, selective), newPair(1024, selective)
		sender := newPair(1024, selective)
		var now roce.Time
		inSeries := 0
		for turn := range 500 {
			now = now.Add(200 * us)
			if sender.qp[0].Status().Queued == 0 {
				m := sender.pool.Get(1 + random.IntN(MaxMessage))
				copy(m.Data, source)
				sender.qp[0].Send(now, m)
			}
			for _, train := range transmitted(sender.qp[0], now) {
				for range 1 + random.IntN(2) {
					copied := train
					copied.Data = bytes.Clone(train.Data)
					if random.IntN(20) == 0 {
						copied.Data[random.IntN(len(copied.Data))] ^= 1
					}
					ce := random.IntN(100) == 0
					receiveTrain(singly.qp[1], now, &copied, ce, false)
					inSeries += receiveTrain(together.qp[1], now, &copied, ce, true)
				}
			}

			for want := singly.qp[1].Next(); want != nil; want = singly.qp[1].Next() {
				got := together.qp[1].Next()
				if got == nil || !bytes.Equal(got.Data, source[:len(want.Data)]) {
					t.Fatalf("selective %v, turn %d: a message is missing or damaged", selective, turn)
				}
				singly.pool.Put(want)
				together.pool.Put(got)
			}
			if together.counters != singly.counters {
				t.Fatalf("selective %v, turn %d: counted %+v, want %+v", selective, turn, together.counters, singly.counters)
			}
			replies := transmitted(together.qp[1], now)
			same := slices.EqualFunc(replies, transmitted(singly.qp[1], now), func(a, b roce.Train) bool {
				return bytes.Equal(a.Data, b.Data)
			})
			if !same {
				t.Fatalf("selective %v, turn %d: the replies differ", selective, turn)
			}
			for _, train := range replies {
				receiveTrain(sender.qp[0], now, &train, false, false)
			}
		}
		if inSeries == 0 || together.counters.OutOfSequence == 0 || together.counters.ECNMarked == 0 {
			t.Errorf("selective %v: the trains had no series, no gap or no ECN mark", selective)
		}
	}
}
