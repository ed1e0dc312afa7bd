import pytest
import torch
import torch.nn.functional as F
from torch.utils._python_dispatch import TorchDispatchMode

from dsprune.distill import loss
from dsprune.distill.loss import Head, Loss, compare
from dsprune.distill.pair import Quality


@pytest.fixture(autouse=True)
def small_chunks(monkeypatch):
    monkeypatch.setitem(loss.CHUNK_LOGITS, "cpu", 16 * 101)


def heads(tokens, student_rows=101, teacher_rows=101, dtype=torch.float32):
    torch.manual_seed(0)
    student = Head(*(torch.randn(rows, 12).to(dtype).requires_grad_() for rows in (tokens, student_rows)))
    return student, Head(*(0.5 * torch.randn(rows, 20).to(dtype) for rows in (tokens, teacher_rows)))


def log_probabilities(*pair):
    return [(head.hidden.double() @ head.weight.double().T)[:, :101].log_softmax(-1) for head in pair]


@pytest.mark.parametrize(("tokens", "rows"), [(1, (101, 101)), (37, (101, 101)), (37, (104, 101)), (32, (101, 128))])
@pytest.mark.parametrize(("dtype", "tolerance"), [(torch.float32, 1e-5), (torch.bfloat16, 3e-2)])
def test_value_and_gradients_equal_the_naive_loss(tokens, rows, dtype, tolerance):
    student, teacher = heads(tokens, *rows, dtype)
    naive = F.kl_div(*log_probabilities(student, teacher), log_target=True, reduction="sum")
    fused = Loss()(student, teacher)
    assert fused.item() == pytest.approx(naive.item(), rel=tolerance)
    for ours, theirs in zip(*(torch.autograd.grad(0.3 * each, student[:2]) for each in (fused, naive)), strict=True):
        assert (ours - theirs).norm() <= tolerance * theirs.norm()


@pytest.mark.parametrize("share", [0, 0.3])
def test_the_likeliest_tokens_give_the_kl_of_the_coarser_outcomes(share):
    (student, teacher), labels = heads(37, teacher_rows=104), torch.randint(101, (37,))
    q, p = (each.exp() for each in log_probabilities(student, teacher))
    naive = share * F.nll_loss(q.log(), labels, reduction="sum")
    q, p = (each.gather(1, p.topk(5).indices) for each in (q, p))
    q, p = (torch.cat([each, 1 - each.sum(1, keepdim=True)], 1) for each in (q, p))
    naive += (1 - share) * (p * (p / q).log()).sum()
    fused = Loss(share)(student, loss.likeliest(teacher, 5, 101), labels)
    assert fused.item() == pytest.approx(naive.item(), rel=1e-3)
    for ours, theirs in zip(*(torch.autograd.grad(each, student[:2]) for each in (fused, naive)), strict=True):
        assert (ours - theirs).norm() <= 2e-3 * theirs.norm()


@pytest.mark.parametrize("share", [0, 0.3, 1])
def test_capped_logits_and_a_share_of_cross_entropy_equal_the_naive_loss(share):
    student, teacher = (head._replace(cap=cap) for head, cap in zip(heads(37), (3.0, 2.0), strict=True))
    labels = torch.randint(101, (37,)).index_fill(0, torch.tensor([3, 20]), -100)
    log_q, log_p = ((h.cap * (h.hidden @ h.weight.T / h.cap).tanh()).log_softmax(-1) for h in (student, teacher))
    naive = (1 - share) * F.kl_div(log_q, log_p, log_target=True, reduction="sum")
    naive += share * F.nll_loss(log_q, labels, reduction="sum")
    fused = Loss(share)(student, teacher if share < 1 else None, labels)
    assert fused.item() == pytest.approx(naive.item(), rel=1e-5)
    torch.testing.assert_close(*(torch.autograd.grad(each, student[:2]) for each in (fused, naive)))


def test_no_tokens_give_no_loss_and_zero_gradients():
    student, teacher = heads(0)
    fused = Loss()(student, teacher)
    fused.backward()
    assert fused == 0
    assert not student.weight.grad.any()


def test_logits_of_all_tokens_never_exist():
    class Largest(TorchDispatchMode):
        size = 0

        def __torch_dispatch__(self, function, types, args=(), kwargs=None):
            result = function(*args, **kwargs or {})
            if isinstance(result, torch.Tensor):
                self.size = max(self.size, result.numel())
            return result

    student, teacher = heads(1000)
    with Largest() as largest:
        Loss()(student, teacher).backward()
    assert largest.size <= teacher.hidden.numel() < 1000 * 101 / 5


def test_quality_equals_the_naive_figures():
    student, teacher = heads(45)
    labels = torch.randint(101, (45,)).index_fill(0, torch.tensor([3, 40]), -100)
    log_q, log_p = log_probabilities(student, teacher)
    quality = Quality.of(compare(student, teacher, labels).tolist())
    assert quality.kl == pytest.approx(F.kl_div(log_q, log_p, log_target=True, reduction="batchmean").item(), rel=1e-5)
    assert quality.perplexity == pytest.approx(F.nll_loss(log_q, labels).exp().item(), rel=1e-4)
    assert quality.teacher_perplexity == pytest.approx(F.nll_loss(log_p, labels).exp().item(), rel=1e-4)
    assert quality.top1_agreement == (log_q.argmax(1) == log_p.argmax(1)).double().mean().item()
