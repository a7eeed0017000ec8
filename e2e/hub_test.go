package e2e

import (
	"net/netip"
	"os"
	"os/exec"
	"path/filepath"
	"strconv"
	"strings"
	"testing"
	"time"

	"golang.org/x/sys/unix"

	"ipoibd/internal/testkit/lab"
	"ipoibd/ipoib"
)

func TestHubWithDefaultFlagsUsesEveryWorker(t *testing.T) {
	const spokes, workers = 12, 4
	c := lab.NewCluster(t, 1+spokes)
	hub, others := c.Hosts[0], c.Hosts[1:]
	lab.StartDaemons(lab.Binary(t), others, []netip.Addr{hub.IPv4})
	cmd := exec.Command(lab.Binary(t), hub.Flags(c.Listed(0)...)...)
	profile := filepath.Join(t.TempDir(), "mutex")
	cmd.Env = append(os.Environ(), "GOMAXPROCS=8", "IPOIBD_MUTEXPROFILE="+profile) // as on a machine with eight CPUs
	d := hub.DaemonCommand(cmd)

	load := hub.Exchange(others)
	time.Sleep(2 * time.Second)
	for _, h := range others {
		must(t, h.Transfer(hub, hub.Overlay4, 1<<20))
	}
	load.Stop()

	loads := lab.StatusAs[ipoib.Status](d).WorkerLoads
	t.Logf("%+v", loads)
	if len(loads) != workers {
		t.Fatalf("%d workers, want %d", len(loads), workers)
	}
	for _, l := range loads {
		if l.Connections != spokes/workers || min(l.PacketsReceived, l.PacketsTransmitted) < 1000 {
			t.Errorf("a worker has %+v, want %d busy connections", l, spokes/workers)
		}
	}

	d.Stop()
	top, err := exec.Command("go", "tool", "pprof", "-top", "-nodecount=5", profile).CombinedOutput()
	t.Logf("%s", top)
	if err != nil || !strings.Contains(string(top), "Type: delay") {
		t.Errorf("reading the mutex profile: %v", err)
	}
}

// A busy worker keeps one of Go's processors, so the control plane needs one more.
func TestLosingCPUsLeavesAProcessorBesideTheWorkers(t *testing.T) {
	t.Parallel()
	a, b := lab.Pair(t, lab.Link{})
	d, _ := lab.Connect(a, b)
	var allowed unix.CPUSet
	must(t, unix.SchedGetaffinity(0, &allowed))
	cpu := 0
	for !allowed.IsSet(cpu) {
		cpu++
	}
	a.Run("taskset", "--all-tasks", "--cpu-list", "--pid", strconv.Itoa(cpu), strconv.Itoa(d.PID()))
	// Go looks for a new limit once a second while the program is busy.
	a.PingSeries(b.Overlay4, 5*time.Millisecond, 2500*time.Millisecond)

	workers := len(lab.StatusAs[ipoib.Status](d).WorkerLoads)
	if processors := int(d.Metrics().Sum("go_sched_gomaxprocs_threads")); processors <= workers {
		t.Errorf("GOMAXPROCS is %d with %d workers", processors, workers)
	}
}
