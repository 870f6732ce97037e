import os

import progress
import torch
import torch.distributed as dist

dist.init_process_group("gloo")
model = torch.nn.parallel.DistributedDataParallel(torch.nn.Linear(8, 1))
optimizer = torch.optim.Adam(model.parameters())
done = 0
if os.path.exists("saved.pt"):
    done, weights, moments = torch.load("saved.pt")
    model.load_state_dict(weights)
    optimizer.load_state_dict(moments)
loader = torch.utils.data.DataLoader(torch.randn(400, 8), batch_size=4, num_workers=1)
for step, batch in zip(range(done, progress.STEPS), loader, strict=False):
    progress.before_step(step)
    optimizer.zero_grad()
    model(batch).square().mean().backward()
    optimizer.step()
    if step + 1 == progress.SAVE_AT and dist.get_rank() == 0:
        torch.save((step + 1, model.state_dict(), optimizer.state_dict()), "saved.pt")
progress.finish(model.parameters())
dist.barrier()  # lets gloo's threads finish, or they can crash or hang the exit
del model  # or torch may end gloo's threads while it holds the GIL, which they need
dist.destroy_process_group()
